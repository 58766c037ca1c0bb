"""How the apps that a framework starts find their folders. fedbench sets these variables when it starts one."""

SERVER = "FEDBENCH_SERVER"
"""The server's folder."""
SITES = "FEDBENCH_SITES"
"""The folder that holds a site's folder, which is named after its silo."""
SIMULATION = "FEDBENCH_SIMULATION"
"""Set in a simulator's processes. Only they may draw privacy noise from the study's seed."""
