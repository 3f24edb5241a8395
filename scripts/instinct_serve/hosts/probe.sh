# Everything that is read from a host, in one go. POSIX sh; changes nothing.
# probe.py sets PROBE to paths.sh, this text and the runtime's, then calls `everything`.

KFD=/sys/class/kfd/kfd

everything() {
  export LC_ALL=C PATH="$PATH:/usr/sbin:/sbin:${ROCM_PATH:-/opt/rocm}/bin"
  LIMIT=
  timeout -k 1 9 true 2>/dev/null && LIMIT="timeout -k 1 $SECONDS_EACH"
  runtime_parts
  parts="$parts account system sysfs cache"
  if command -v amd-smi >/dev/null; then
    parts="smi_static smi_version smi_metric $parts"
    [ -d $KFD/proc ] || parts="smi_process $parts"
    [ -d $KFD/topology ] || parts="smi_list $parts"
  fi
  together $parts
}

# Runs the parts at once and prints them in turn, with no temporary file: the disk may be full.
together() {
  [ $# = 0 ] && return
  part=$1
  shift
  together "$@" | {
    # A process that hangs in the driver cannot be killed. It holds only the pipe to `cat`, which can.
    said=$($LIMIT sh -c 'eval "$PROBE"; { "read_$0"; printf "\n%s" "$MARK=$?"; } 2>&1 | cat' "$part" </dev/null 2>&1)
    cat
    printf '\n%s %s\n%s\n' "$MARK" "$part" "$said"
  }
}

say() { printf '%s %s\n' "$1" "$2"; }

# Sets `existing` to the path, or to its nearest ancestor that is there.
nearest() {
  existing=$1
  while [ "$existing" ] && [ ! -e "$existing" ] && [ ! -L "$existing" ]; do existing=${existing%/*}; done
  existing=${existing:-/}
}

disk() {
  nearest "$1"
  say disk_path "$1"
  stat -L -c 'disk_id %d' "$existing"
  stat -f -c 'disk_blocks %a %S %b' "$existing"
}

read_account() {
  say user "$(id -un 2>/dev/null)"
  say home "$HOME"
  say hostname "$(uname -n)"
  absolute "${XDG_CACHE_HOME:-$HOME/.cache}/instinct-serve"
  say state_folder "$path"
  case $HF_TOKEN$HUGGING_FACE_HUB_TOKEN in *[![:space:]]*) say token_variable set ;; esac
  hf_home
  absolute "${HF_TOKEN_PATH:-$path/token}"
  [ -f "$path" ] && grep -qs '[^[:space:]]' "$path" && say token_file "$path"
  [ "${ROCR_VISIBLE_DEVICES+set}" ] && say ROCR_VISIBLE_DEVICES "$ROCR_VISIBLE_DEVICES"
  [ "${HIP_VISIBLE_DEVICES+set}" ] && say HIP_VISIBLE_DEVICES "$HIP_VISIBLE_DEVICES"
  [ "${CUDA_VISIBLE_DEVICES+set}" ] && say CUDA_VISIBLE_DEVICES "$CUDA_VISIBLE_DEVICES"
  for pair in http_proxy:HTTP_PROXY https_proxy:HTTPS_PROXY all_proxy:ALL_PROXY; do
    eval "proxy=\${${pair%:*}:-\$${pair#*:}}"
    proxy=${proxy#*://}
    case ${proxy##*@} in
      '') ;;
      localhost | localhost[:/]* | 127.* | '[::1]'*) say proxy "${pair%:*} loopback" ;;
      *) say proxy "${pair%:*}" ;;
    esac
  done
  # A session that is not a login often lacks ~/.local/bin.
  PATH=$PATH:$HOME/.local/bin
  for program in docker podman vllm sbatch sudo; do
    command -v $program >/dev/null && say program $program
  done
  IFS=:
  for tool in hf uvx; do
    for folder in $PATH; do
      [ -f "$folder/$tool" ] && [ -x "$folder/$tool" ] && absolute "$folder/$tool" && say downloader "$path" && break
    done
  done
  return 0
}

read_system() {
  for file in /dev/kfd /dev/dri/renderD*; do
    [ -r "$file" ] && [ -w "$file" ] && say usable "$file"
  done
  stat -L -c 'device %n %g %a %G' /dev/kfd /dev/dri/renderD* 2>/dev/null
  for group in $(getent group video render 2>/dev/null); do say group "$group"; done
  for file in /dev/infiniband/*; do
    [ -c "$file" ] && say rdma "$file"
  done
  [ -d /sys/module/amdgpu ] && say module loaded
  [ -d $KFD/topology/nodes ] && say kfd_tree present
  [ -d $KFD/proc ] && [ -r $KFD/proc ] && say kfd_processes listed
  first_line module_version /sys/module/amdgpu/version
  first_line rocm_version "${ROCM_PATH:-/opt/rocm}/.info/version"
  first_line numa_balancing /proc/sys/kernel/numa_balancing
  first_line kernel_arguments /proc/cmdline
  first_line selinux_enforcing /sys/fs/selinux/enforce
  first_line selinux_devices /sys/fs/selinux/booleans/container_use_devices
  grep -hs ' 0A ' /proc/net/tcp /proc/net/tcp6 | while read -r _ address _; do say listening "${address##*:}"; done
  ip -o -4 address show up 2>/dev/null | while read -r _ name _ address _; do say interface "$name $address"; done
  return 0
}

first_line() {
  line=
  { read -r line <"$2"; } 2>/dev/null
  [ "$line" ] && say "$1" "$line"
}

read_sysfs() {
  keys='simd_count|gfx_target_version|vendor_id|device_id|location_id|domain|drm_render_minor|unique_id|num_xcc'
  grep -HE "^($keys|heap_type|size_in_bytes) |^[0-9]+\$|^[A-Z]PX\$|^PCI_ID=1002:" \
    $KFD/topology/nodes/*/properties $KFD/topology/nodes/*/gpu_id $KFD/topology/nodes/*/mem_banks/*/properties \
    $KFD/proc/*/vram_* /sys/class/drm/renderD*/device/mem_info_vram_total \
    /sys/class/drm/renderD*/device/mem_info_vram_used /sys/class/drm/renderD*/device/current_compute_partition \
    /sys/bus/pci/devices/*/uevent 2>&1
  return 0
}

read_cache() {
  hub_cache "$CHOSEN_CACHE" "$MODEL"
  say hub_cache "$path"
  disk "$path"
  if [ ! -d "$existing" ]; then
    say state blocked
  else
    if [ -d "$root" ]; then say state present; else say state absent; fi
    [ -w "$existing" ] && [ -x "$existing" ] && say writable yes
  fi
  return 0
}

# The few sections that are needed come much sooner than all of them.
read_smi_static() { amd-smi static --asic --bus --vram --driver --json || amd-smi static; }
read_smi_version() { amd-smi version --json || amd-smi version; }
read_smi_metric() { amd-smi metric --mem-usage --json; }
read_smi_process() { amd-smi process --json; }
read_smi_list() { amd-smi list -e --json; }
