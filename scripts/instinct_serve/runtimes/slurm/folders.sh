# A launch's files, as the login node sees them. $1 is the folder that holds tries/, allocations/ and hardware/.
root=$1 tries=$1/tries

age() { echo $(($(date +%s) - $(stat -c %Y "$1" 2>/dev/null || echo 0))); }

# A site has several login nodes, and on another one only the file's age tells.
prepares() {
    local host pid
    read -r host pid 2>/dev/null <"$1/preparing" || return
    if [[ $host == "$HOSTNAME" ]]; then grep -qsa "${1##*/}" "/proc/$pid/cmdline"; else (($(age "$1/preparing") < 120)); fi
}

# Sets `allocation` and `job_id` for a try. A job is known by its name too, since its number may be used again.
find_job() {
    allocation= job_id=
    read -r allocation 2>/dev/null <"$1/allocation" && read_job
}
read_job() { { read -r job_id <"$allocation/job_id" && read -r job_name <"$allocation/name"; } 2>/dev/null; }

# Prints STATE|REASON|TIME LEFT|START, or nothing for a job that Slurm has forgotten. Fails if Slurm does not answer.
ask_slurm() {
    local said
    if said=$(SLURM_TIME_FORMAT=%s timeout 20 squeue -h -a -t all -u "$UID" -n "$job_name" -j "$job_id" -o '%T|%r|%L|%S' 2>&1); then
        grep '|' <<<"$said" || true
    else
        [[ $said == *'Invalid job id'* ]]
    fi
}

end_allocation() {
    if read_job; then
        scancel --quiet -u "$UID" -n "$job_name" "$job_id"
        case $(ask_slurm || echo unknown) in unknown | PENDING* | CONFIGURING* | RUNNING* | SUSPENDED*) return 1 ;; esac
    fi
    # The job writes its last words meanwhile.
    rm -rf "$allocation" 2>/dev/null || { sleep 1; rm -rf "$allocation"; } || true
}

set_next() { echo "$1" >"$allocation/next.new" && mv "$allocation/next.new" "$allocation/next"; }

# A filter in these would hide our jobs.
unset "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SINFO_@}"
