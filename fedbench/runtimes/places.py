"""How the apps that a framework starts find their folders. fedbench sets these variables when it starts one."""

SERVER = "FEDBENCH_SERVER"
"""The server's folder."""
SITES = "FEDBENCH_SITES"
"""The folder that holds a site's folder, which is named after its silo."""
RELAY = "FEDBENCH_RELAY"
"""The socket of a running `fedbench site`."""
