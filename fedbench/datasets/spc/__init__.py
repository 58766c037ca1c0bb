"""Second primary cancer in lung cancer survivors: the Taiwan and SEER registries, and generated stand-ins."""
