"""The release, and the versions of what graphopt stores."""

VERSION = "0.1.0"
FORMAT_VERSION = 1  # of optimised models, kernel manifests, dumps and `--json`
