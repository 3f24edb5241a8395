# One try of a launch. scripts.py puts its settings, site.sh and node.sh before this text.
#   head     on the job's first node: choose the ports, and start a task on each node
#   task     the server
#   visit    from the login node: run a command in the image, beside the server

head_() {
    load_modules "${modules[@]}" || { touch "$try/failed.modules"; exit 1; }
    export HEAD PORT MASTER_PORT
    HEAD=$(address_of "$SLURMD_NODENAME")
    # Clients know the port of the server that ran here before.
    [[ $port_is_fixed ]] || read -r port 2>/dev/null <"$allocation/port"
    PORT=$(free_port "$port")
    [[ -z $port_is_fixed || $PORT == "$port" ]] || { touch "$try/failed.ports"; exit 1; }
    MASTER_PORT=$(free_port $((PORT + 1)))
    echo "$PORT" >"$allocation/port"
    echo "$SLURMD_NODENAME ${HEAD:-$SLURMD_NODENAME} $PORT $(date +%s.%N)" >"$try/place.new"
    mv "$try/place.new" "$try/place"
    start_tasks bash "$try/try.sh" task
}

# Slurm's name for a GPU is whatever the site wrote, so the driver is asked. A later plan reads the answer.
check_hardware() {
    local gpu found
    [[ -e /dev/kfd ]] || { [[ -z $gfx_version ]]; return; }
    for gpu in /sys/class/kfd/kfd/topology/nodes/*; do
        grep -qs '^simd_count [1-9]' "$gpu/properties" || continue
        found=$(awk '{ seen[$1] = $2 } $1 == "size_in_bytes" { mib += $2 / 1048576 }
            END { printf "%d %d %d", seen["gfx_target_version"], seen["device_id"], mib }' \
            "$gpu/properties" "$gpu"/mem_banks/*/properties)
        echo "$found" >"$try/hardware"
        echo "$found" >"$try/../../hardware/$SLURM_JOB_PARTITION"
        [[ -z $gfx_version ]] || { [[ ${found%% *} == "$gfx_version" ]] && ((${found##* } >= least_mib)); }
        return
    done
}

give_secrets() {
    local pair
    while IFS= read -rd '' pair; do
        [[ $SLURM_PROCID != 0 && $pair == VLLM_API_KEY=* ]] || give "$pair"
    done <"$try/secrets"
}

task() {
    exec >"$try/log.$SLURM_PROCID" 2>&1
    [[ $SLURM_PROCID != 0 ]] || echo "$SLURM_JOB_ID.$SLURM_STEP_ID" >"$try/step"
    check_hardware || { touch "$try/failed.hardware"; exit 1; }
    set_up
    # A signal reaches the server too, and its scratch folder must outlive it.
    trap : TERM
    give_secrets
    give INSTINCT_SERVER="${try##*/}"
    give SPT_NOENV=1
    unpack_if_needed && echo "$image" >"$try/image.$SLURM_PROCID" && serve
    local code=$?
    (set -C; echo "$SLURM_PROCID $code $SLURMD_NODENAME" >"$try/first") 2>/dev/null
    exit $code
}

visit() {
    read -r node _ <"$try/place" && read -r job_id <"$allocation/job_id" || exit 1
    clean_environment "${secret_names[@]}"
    load_modules "${modules[@]}" >&2 || exit
    exec srun --quiet --overlap --immediate=30 --jobid="$job_id" -N1 -n1 -w "$node" bash "$try/try.sh" beside "$@"
}

beside() {
    set_up
    give_secrets
    give INSTINCT_SERVER="${try##*/}"
    read -r image <"$try/image.0"
    in_image "$@"
}

read -r allocation <"$try/allocation"
case $1 in
head) head_ ;;
*) "$@" ;;
esac
