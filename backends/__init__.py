"""The built-in file formats. Installed as `averager.backends`."""
