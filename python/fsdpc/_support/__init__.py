"""Files, processes, devices and the installation: what the other packages share."""
