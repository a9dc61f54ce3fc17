"""Rigid clusters: the network that moves them in training, and the tracks or straight paths that they end as."""
