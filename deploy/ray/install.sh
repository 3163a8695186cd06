#!/usr/bin/env bash
# Installs the synced source in a virtual environment, unless it is there already.
# Arguments go to pip.
set -euo pipefail
cd ~/.disagg
chmod 700 .

digest=$({ echo "$@"; find source -type f -not -name '*.pyc' -print0 | LC_ALL=C sort -z |
  xargs -0 sha256sum; } | sha256sum)
[[ -f venv/installed && $(<venv/installed) == "$digest" ]] && exit

for python in python3.12 python3.11 python3 ""; do
  if [[ -z $python ]]; then
    echo "error: $(hostname) has neither Python 3.11 nor 3.12 on its PATH" >&2
    exit 1
  fi
  "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' \
    2>/dev/null && break
done
[[ -x venv/bin/pip ]] || "$python" -m venv venv
venv/bin/pip install --quiet ./source "$@"

# `ray down` and `ray exec` look for their commands on the PATH.
line='export PATH="$HOME/.disagg/venv/bin:$PATH"'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
echo "$digest" >venv/installed
