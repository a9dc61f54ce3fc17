"""Quaternions, cameras and spherical harmonics."""
