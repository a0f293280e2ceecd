#!/usr/bin/env bash
# Holds the order of the rooms in cpp/: each includes only itself and rooms of a lower rank.
set -euo pipefail
cd "$(dirname "$0")/../../cpp"
grep -rnE '^#include ("|<(xla|nanobind)/)' . | awk -F'["<>]' '
  BEGIN {
    rank["base"] = 1; rank["cpu"] = 2; rank["simd"] = 3; rank["layout"] = 4
    rank["move"] = rank["nn"] = 5; rank["ffi"] = 6
  }
  {
    split($1, file, "[/:]"); split($2, header, "/")
    from = file[2]; to = header[1]
    if (to == "xla") allowed = $1 ~ /^\.\/ffi\/xla\./
    else if (to == "nanobind") allowed = $1 ~ /^\.\/ffi\/module\./
    else if ($2 == "ffi/xla.h") allowed = $1 ~ /^\.\/ffi\/(xla|module)\./
    else allowed = (from in rank) && (to in rank) && (from == to || rank[to] < rank[from])
    if (!allowed) { print "against the order of the rooms: " $0; failed = 1 }
  }
  END { exit failed }'
