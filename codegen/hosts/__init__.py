"""Files that launch exported kernels from other languages. docs/hosts.md describes them."""

# Each host's name, and the extension of its files.
HOSTS = {"js": "js", "c": "h", "rust": "rs"}
