"""From names, files and frames to a raw `Dataset`. A reader fits nothing."""
