# One look at one try. Each section opens with a line "MARKER name".
try=$tries/$2 marker=$3 model_cache=$4 patience=$5 log_lines=$6 log_bytes=$7

section() { printf '\n%s %s\n' "$marker" "$1"; }
show() { section "$1"; cat "$2" 2>/dev/null; }

# Every question costs the whole cluster's controller. The job's own files tell of a start or an end at once, so
# Slurm is asked after those, and otherwise less and less often: from every 2 seconds to every minute.
is_due() {
    local state=$allocation/state pause=$(($(age "$allocation/job_id") / 10 + 2)) news
    [[ -e $state ]] || return 0
    case $(cut -d'|' -f2 "$state") in
    *ING | SUSPENDED | STOPPED | RE*) ;;
    *) return 1 ;;
    esac
    for news in "$allocation"/{began,ended} "$try/exit"; do [[ $news -nt $state ]] && return; done
    [[ ! -e $allocation/ended ]] || pause=2
    ((patience > 0)) || pause=2
    (($(age "$state") >= (pause < 60 ? pause : 60)))
}

refresh() {
    local state
    if ! state=$(ask_slurm); then touch -c "$allocation/state"; return; fi
    # squeue forgets a job within minutes, and only sacct knows who cancelled it.
    case $state in '' | CANCELLED*)
        account=$(timeout 20 sacct -nPX -j "$job_id" --name "$job_name" -o State 2>/dev/null | tail -n 1)
        case $account in '' | PENDING | RUNNING) state=${state:-GONE} ;; *) state=$account ;; esac
        ;;
    esac
    echo "$(date +%s)|$state" >"$allocation/state.$$" && mv "$allocation/state.$$" "$allocation/state"
} 2>/dev/null

[[ -d $try ]] || exit 0
for ((waited = 0; waited < patience; waited++)); do
    [[ ! -e $try/place || -e $try/parked ]] && [[ ! -e $try/exit ]] || break
    sleep 0.1
done
[[ -d $try ]] || exit 0

section lives
if prepares "$try"; then echo yes; fi
if find_job "$try"; then
    if is_due; then refresh; fi
    show job_id "$allocation/job_id"
    show state "$allocation/state"
    section allocation
    ls "$allocation"
    section out
    tail -c 8192 "$allocation/slurm.out" 2>/dev/null
fi
section files
ls "$try"
for name in place exit first restart hardware; do show $name "$try/$name"; done
section restarts
wc -l 2>/dev/null <"$try/restarts"
section now
date +%s
section secrets
base64 "$try/secrets" 2>/dev/null
if [[ -e $try/downloading ]]; then section downloaded_kib; du -skL "$model_cache/blobs" 2>/dev/null | cut -f1; fi
for name in pull download job; do section $name; tail -c 8192 "$try/$name.log" 2>/dev/null; done
# Of several nodes, the one that ended first has the cause.
read -r rank _ 2>/dev/null <"$try/first"
section log
tail -n "$log_lines" "$try/log.${rank:-0}" 2>/dev/null | tail -c "$log_bytes"
exit 0
