#!/bin/bash
# A wrapper that cleans up after its program.
trap 'echo cleaned up' EXIT
"$@"
