# Shared by the scripts beside it. Leaves the shell in the repository's root.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# need PACKAGES COMMAND...: unless COMMAND succeeds, installs the Debian PACKAGES or asks for them.
need() {
  local packages=$1
  shift
  "$@" >/dev/null 2>&1 && return
  if [[ $EUID == 0 ]] && command -v apt-get >/dev/null; then
    echo "Installing $packages"
    apt-get -qq update
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $packages >/dev/null
  else
    echo "Something is missing. On Debian or Ubuntu: sudo apt-get install $packages" >&2
    exit 1
  fi
}

has_header() { echo "#include <$1>" | "${CXX:-c++}" -x c++ -E -; }

# enter_venv GROUP...: makes .venv with these dependency groups, and puts it on the PATH.
enter_venv() {
  local python=${PYTHON:-python3}
  need g++ has_header span
  if [[ ! -x .venv/bin/pip ]]; then
    need python3-venv "$python" -c 'import ensurepip'
    need python3-dev "$python" -c \
      'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
    "$python" -m venv .venv
  fi
  export PATH="$PWD/.venv/bin:$PATH"
  pip install --quiet 'pip>=25.1'
  pip install --quiet "${@/#/--group=}"
}

# install_tilewire REQUIREMENT [CMAKE_OPTION...]: builds in build/release and installs into .venv.
install_tilewire() {
  echo "Building Tilewire; the first time takes a few minutes"
  local IFS=';'
  SKBUILD_CMAKE_ARGS="${*:2}" pip install --quiet --no-build-isolation "$1" \
    --config-settings build-dir=build/release --config-settings build.targets=_core
}
