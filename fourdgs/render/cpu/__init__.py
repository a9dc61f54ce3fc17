"""The CPU renderer: project, sort and bin, then blend tile by tile."""
