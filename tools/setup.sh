# shellcheck shell=bash
# Set-up on Debian or Ubuntu, sourced by quickstart, test, benchmark and try-kubernetes. Each step skips what is already there.
# Apart from system packages, everything goes into .venv and .tools in the checkout.

checkout=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
python=${PYTHON:-$(command -v python3 || echo python3)}
export PATH=$checkout/.venv/bin:$checkout/.tools/bin:$PATH:/usr/sbin:/sbin:$checkout/.tools/conda/bin

say() { printf '==> %s\n' "$*" >&2; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo --preserve-env env PATH="$PATH" PYTHONDONTWRITEBYTECODE=1 "$@"; fi
}

# Runs as root. Debian starts and enables a server when it is installed; ours are only ever started on loopback.
install_without_services() {
  local policy=/usr/sbin/policy-rc.d units=/etc/systemd/system/multi-user.target.wants before unit
  before=$(ls "$units" 2>/dev/null)
  if [ ! -e "$policy" ]; then
    trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    printf '#!/bin/sh\nexit 101\n' >"$policy" && chmod +x "$policy"
  fi
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --no-remove \
    -o Dpkg::Options::=--force-unsafe-io -o DPkg::Lock::Timeout=300 "$@" >/dev/null || return
  for unit in "$units"/*.service; do
    if [ -L "$unit" ] && ! grep -qxF "${unit##*/}" <<<"$before"; then systemctl --quiet disable "${unit##*/}" || true; fi
  done
}

install_packages() {
  local present missing=() name
  if ! command -v apt-get >/dev/null; then
    say "this is not Debian or Ubuntu; going on as if these were installed: $*"
    return
  fi
  # Virtual names count: Docker's containerd.io provides containerd and runc, and Debian's would replace it.
  present=$(dpkg-query -W -f '${db:Status-Abbrev}${Package}, ${Provides}\n' | sed -n 's/^.i //p' | tr -s ', ' '\n')
  for name; do grep -qxF "$name" <<<"$present" || missing+=("$name"); done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  [ -n "${lists_updated:-}" ] || as_root apt-get update -qq || say "some package lists could not be updated"
  lists_updated=1
  as_root bash -c "$(declare -f install_without_services); install_without_services \"\$@\"" install "${missing[@]}"
}

# install_base_packages [MORE...]: Python 3.11 or later, and fusermount3.
install_base_packages() {
  install_packages ca-certificates fuse3 python3 python3-venv "$@"
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    install_packages python3.11 python3.11-venv python3.11-dev
    python=python3.11
  fi
}

# install_project [EXTRAS]: casfs, editable, in .venv, with the versions in the lock file.
# pip installs casfs alone, as it does for a user. With the extra `dev` there are many packages, and uv takes half the time.
install_project() {
  local stamp install=("$checkout/.venv/bin/pip" install -q --disable-pip-version-check -c "$checkout/requirements.lock")
  stamp=$checkout/.venv/installed-$(cat - "$checkout"/{pyproject.toml,requirements.lock} <<<"${1:-}" | sha256sum | cut -c-16)
  [ -e "$stamp" ] && return
  say "installing casfs${1:+[$1]} into .venv"
  [ -x "$checkout/.venv/bin/pip" ] || "$python" -m venv "$checkout/.venv"
  if [[ ,${1:-}, == *,dev,* ]]; then
    "${install[@]}" uv
    install=(uv pip install -q --project "$checkout" -p "$checkout/.venv" --compile-bytecode -c "$checkout/requirements.lock")
  fi
  "${install[@]}" -e "$checkout${1:+[$1]}"
  touch "$stamp"
}

# An installed wheel comes with bytecode. Without it, each casfs command would first compile its modules.
compile_project() {
  python3 -m compileall -q "$checkout"/{casfs,indexer,cache_tiers,deploy,tools,tests/support}
}

has_micromamba() { command -v micromamba >/dev/null; }

install_conda_packages() {
  local prefix=$checkout/.tools/conda verb=create name
  [ -d "$prefix/conda-meta" ] && verb=install
  for name; do
    compgen -G "$prefix/conda-meta/$name-[0-9]*.json" >/dev/null && continue
    say "installing from conda-forge: $*"
    micromamba "$verb" -y -q -p "$prefix" --override-channels -c conda-forge "$@"
    return
  done
}

install_azurite() {
  [ -x "$checkout/.tools/azurite/node_modules/.bin/azurite-blob" ] && return
  say "installing Azurite into .tools"
  npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$checkout/.tools/azurite" azurite@3.35.0
}

install_servers() {
  [ -d "$checkout/.tools/servers/usr" ] && return
  say "installing the servers that the tests checkpoint into .tools"
  "$checkout/tools/get-servers" "$checkout/.tools/servers"
}

install_runtimes() {
  [ -x "$checkout/.tools/bin/containerd2" ] && { [ -x "$checkout/.tools/containerd2/runc" ] || ! has_micromamba; } && return
  say "installing criu, runsc, containerd 2 and Docker into .tools"
  as_root "$checkout/tools/get-runtimes" "$checkout/.tools"
}

# Wait for every background step, and fail if one did.
wait_for() {
  local pid status=0
  for pid; do wait "$pid" || status=$?; done
  return "$status"
}
