address_of() { getent ahostsv4 "$(sinfo -ahNn "$1" -o %o | head -n 1)" | awk '{print $1; exit}'; }

interface_of() { PATH=$PATH:/usr/sbin:/sbin ip -o -4 address show to "$1" | awk '{print $2; exit}'; }

free_port() {
    local port=$1
    while grep -qs ":$(printf %04X "$port") [0-9A-F:]* 0A " /proc/net/tcp{,6}; do port=$((port + 1)); done
    echo "$port"
}

# Sets a variable in the container, and keeps its value off the command line.
give() { local program=${apptainer##*/}; export "${program^^}ENV_$1"; }

# The container's home is a folder on the node: the user's own would bring its Python packages.
set_up() {
    apptainer=$(command -v apptainer || command -v singularity) || { echo "apptainer: command not found"; exit 127; }
    scratch=$(mktemp -d) && cd "$scratch" || exit
    trap 'rm -rf "$scratch"' EXIT
    # HIP numbers the GPUs that ROCr leaves, so Slurm's list must be applied only once.
    local gpus=${ROCR_VISIBLE_DEVICES:-${CUDA_VISIBLE_DEVICES:-}}
    [[ -z $gpus ]] || give ROCR_VISIBLE_DEVICES="$gpus"
    [[ -z $gpus ]] || give HIP_VISIBLE_DEVICES="$(seq -s, 0 "$(tr -cd , <<<"$gpus" | wc -c)")"
}

# Without FUSE, an ordinary user cannot mount an image file.
unpack_if_needed() {
    [[ -f $image && $("$apptainer" -s exec "$image" true 2>&1) == *fuse* ]] || return 0
    "$apptainer" -s build --fix-perms --sandbox "$scratch/image" "$image" && image=$scratch/image
}
