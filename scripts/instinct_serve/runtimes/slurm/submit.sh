# One try, on the login node and detached from whoever asked for it: claim the name, fetch, and only then ask for GPUs.
# scripts.py puts the settings and the other scripts before this text. It arrives on standard input, with its secrets.

tell() { (echo instinct-job "$@"); }
fail() { touch "$try/failed.$1"; exit 1; }

finish() {
    trap '' TERM
    kill 0
    rm -rf "$building" "$scratch" "$try"/{pulling,downloading,draining}
    rm -f "$try/preparing"
    [[ -z $is_done ]] || rm -rf "$try"
} &>/dev/null

# The plan holds only if no launch has appeared since the host was probed. Not every shared filesystem has locks,
# so the others are listed after this one can be seen.
claim() {
    local other others=() is_changed=
    mkdir -p "$tries" "$root"/{allocations,hardware} && chmod 700 "$root" || exit
    exec 9>"$root/lock"
    flock -w 20 9 2>/dev/null
    mkdir "$try" && echo "$HOSTNAME $$" >"$try/preparing" || exit
    [[ $starts ]] || return 0
    (umask 077; write_files) || { is_done=1; exit 1; }
    for other in "$tries"/*/labels; do
        other=$(basename "${other%/labels}")
        others+=("$other")
        [[ " $known $job " == *" $other "* ]] || is_changed=1
    done
    [[ -z $is_changed ]] || { rm -rf "$try"; tell changed "${others[@]}"; exit; }
}

# `stop` may come from another login node, where it cannot send a signal.
watched() {
    "$@" &
    local beat=$SECONDS
    while kill -0 $! 2>/dev/null; do
        [[ -d $try && ! -e $try/stopped ]] || exit 1
        ((SECONDS - beat < 10)) || { touch -c "$try/preparing"; beat=$SECONDS; }
        sleep 0.2
    done
    wait $!
}

# Apptainer would keep the layers under the home folder, and unpack them in /tmp, which is often memory.
convert_image() {
    export APPTAINER_TMPDIR=${APPTAINER_TMPDIR:-${SINGULARITY_TMPDIR:-$building}} APPTAINER_CACHEDIR=$building
    export SINGULARITY_TMPDIR=$APPTAINER_TMPDIR SINGULARITY_CACHEDIR=$building
    local plain=
    # As with Docker, a registry on this very host needs no TLS.
    [[ ! $reference =~ ^(localhost|127\.0\.0\.1)[:/] ]] || plain=--no-https
    "$apptainer" pull $plain "$building/image.sif" "docker://$reference" && mv "$building/image.sif" "$image"
}

download_in_image() {
    local name
    for name in HF_TOKEN {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY; do [[ -z ${!name} ]] || give "$name=${!name}"; done
    unpack_if_needed && download_there
}

fetch() {
    make_folders || fail download
    [[ -e $image && -z $downloads ]] && return
    load_modules "${modules[@]}" || fail modules
    set_up
    trap finish EXIT
    if [[ ! -e $image ]]; then
        touch "$try/pulling"
        building=${image%/*}/.building-$job
        { mkdir -p "$building" && watched convert_image; } &>"$try/pull.log" || fail pull
        rm -rf "$building" "$try"/{pulling,pull.log}
    fi
    if [[ $downloads ]]; then
        touch "$try/downloading"
        { watched download_here || watched download_here || watched download_in_image; } &>"$try/download.log" || fail download
        rm -f "$try/downloading"
    fi
    cd "$root"
}

is_running() { [[ $(ask_slurm) == RUNNING* && ! -e $allocation/ended ]]; }

# A job that an earlier try of this name left, or the one in which the server that is to be replaced runs.
take_over() {
    local old
    for allocation in "$root"/allocations/*; do
        read_job && [[ $job_name == "$name" ]] || continue
        old=$(cat "$allocation/next")
        [[ -z $old || ! -d $tries/$old || " $leaving " == *" $old "* ]] || continue
        if [[ $(cat "$allocation/shape") == "$shape" ]] && is_running; then
            echo "$allocation" >"$try/allocation"
            if [[ $old && -e $tries/$old/place && ! -e $tries/$old/exit ]]; then
                serving=$old
                echo "$old" >"$try/fallback"
                touch "$try/draining"
                read -r _ _ port _ <"$tries/$old/place"
                watched bash "$tries/$old/try.sh" visit python3 -I -S -c "$keeper" drain "127.0.0.1:$port" &>/dev/null
            fi
            set_next "$job"
            return
        fi
        # A server that answers is never ended for a job that has yet to queue.
        [[ -z $old || ! -e $tries/$old/place || -e $tries/$old/exit ]] || ! is_running || fail shape
        end_allocation
    done
    return 1
}

submit() {
    allocation=$root/allocations/$job
    mkdir "$allocation" && cd "$allocation" || fail submit
    echo "$allocation" >"$try/allocation"
    echo "$name" >name && echo "$shape" >shape && set_next "$job" && write_batch_script || fail submit
    # Between the two lines there must be no end, or the job would be nobody's.
    trap '' TERM
    id=$(trap - TERM; sbatch --parsable --output=slurm.out "${options[@]}" batch.sh) || fail submit
    echo "${id%%;*}" >job_id || { scancel "${id%%;*}"; fail submit; }
    [[ -d $try && ! -e $try/stopped ]] || end_allocation
}

main() {
    choose_token
    trap finish EXIT
    trap 'exit 143' TERM
    claim
    exec 9>&-
    tell claimed
    exec >"$try/job.log" 2>&1
    fetch
    [[ $starts ]] || { is_done=1; exit; }
    clean_environment "${secret_names[@]}"
    take_over || submit
    for old in $leaving; do [[ $old == "$serving" ]] || rm -rf "${tries:?}/$old"; done
}

choose_token() {
    HF_TOKEN=$(printf %s "${HF_TOKEN:-${HUGGING_FACE_HUB_TOKEN:-$(cat "$token_file")}}" | tr -d "[:space:]")
    if [[ $HF_TOKEN ]]; then export HF_TOKEN; else unset HF_TOKEN; fi
}

building= scratch= is_done= serving=
main </dev/null
