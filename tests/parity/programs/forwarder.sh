#!/bin/bash
# A wrapper that passes a warning on to its program.
trap 'kill -USR1 "$program"' USR1
"$@" &
program=$!
while kill -0 "$program" 2>/dev/null; do wait "$program"; done
