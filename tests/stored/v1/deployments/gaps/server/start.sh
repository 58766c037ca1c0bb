#!/bin/sh
exec fedbench serve "$(dirname "$0")" "$@"
