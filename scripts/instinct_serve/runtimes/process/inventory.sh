# The share of hosts/probe.sh that is about plain processes. It follows docker/inventory.sh.

read_launches() {
  live_notices | sed 's/^/notice /'
  absolute "${XDG_CACHE_HOME:-$HOME/.cache}/instinct-serve/process/engine"
  [ ! -x "$path" ] || list_containers "$path"
}

read_vllm() {
  case ${VLLM:=vllm} in
    */*) absolute "$VLLM" && vllm=$path ;;
    *) vllm=$(PATH=$PATH:$HOME/.local/bin && command -v -- "$VLLM") && absolute "$vllm" && vllm=$path ;;
  esac
  [ ! -d "$vllm" ] || vllm=${vllm%/}/bin/vllm
  [ -f "$vllm" ] && [ -x "$vllm" ] || return 0
  say path "$vllm"
  python=$(head -c 1024 "$vllm" | sed -n '1s/^#! *\([^ ]*\/env  *\)\{0,1\}\([^ ]*python[^ /]*\).*/\2/p')
  # Installers write a line for sh where the interpreter's path is long or has a space.
  beside=$(readlink -f "$vllm")
  for python in "$python" "${beside%/*}/python3" "${beside%/*}/python" python3; do
    python=$(command -v -- "$python") && break
  done
  say python "$python"
  (cd / && "$python" -c "$INSTALLED") || say version "$("$vllm" --version 2>/dev/null | tail -n 1)"
}

# A manager that does not linger ends its units at the last logout. One would also take a job out of its allocation.
read_session() {
  [ -z "$SLURM_JOB_ID$PBS_JOBID$LSB_JOBID" ] || { say scheduled yes && return; }
  if [ -e "/var/lib/systemd/linger/$(id -un)" ]; then
    XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-/run/user/$(id -u)} systemctl --user show-environment >/dev/null && say units yes
  fi
  [ ! -d /run/systemd/system ] || say systemd yes
}
