#!/bin/sh
exec fedbench site "$(dirname "$0")" "$@"
