# One look at one rank of a launch. Each section opens with a line "MARKER name".
engine=$1 job=$2 folder=$3 container=$4 marker=$5 model_cache=$6 patience=$7 log_lines=$8 log_bytes=$9

section() { printf '\n%s %s\n' "$marker" "$1"; }
job_lives() { [ -n "$pid" ] && grep -qs -- "$job" "/proc/$pid/cmdline"; }

pid=$(cat "$folder/pid" 2>/dev/null)
while [ "$patience" -gt 0 ] && job_lives; do
    patience=$((patience - 1))
    sleep 0.1
done

if [ -d "$model_cache" ]; then
    section downloaded_kib
    du -skL "$model_cache/blobs" 2>/dev/null | cut -f1
fi
if job_lives; then lives=1; else lives=; fi
if [ -n "$job" ] && [ -d "$folder" ]; then
    section job
    [ -z "$lives" ] || echo lives
    ls "$folder"
    section failed
    cat "$folder/failed" 2>/dev/null
    section pull
    tail -c 32768 "$folder/pull.log" 2>/dev/null
    section download
    tail -c 8192 "$folder/download.log" 2>/dev/null
    section run
    tail -c 8192 "$folder/job.log" 2>/dev/null
fi
[ -z "$lives" ] || exit 0

if [ -n "$container" ]; then filter=id=$container; else filter=label=instinct-serve.job=$job; fi
if ! found=$("$engine" ps -aq --filter "$filter" --filter label=instinct-serve.plan 2>&1); then
    section engine_down
    echo "$found"
    exit 0
fi
container=$(echo "$found" | grep -E '^[0-9a-f]{12,}$' | head -n 1)
[ -n "$container" ] || exit 0
state=$("$engine" inspect -f '{{.Id}} {{.State.Status}} {{.State.ExitCode}} {{.State.OOMKilled}} {{.State.FinishedAt}}
{{.State.StartedAt}}' "$container") || exit 1
section container
echo "$state"
case $state in
*" running "*)
    section compilers
    "$engine" top "$container" 2>/dev/null | grep -E 'hipcc|clang|cc1plus|ld\.lld' | cksum
    ;;
*)
    section engine_start
    "$engine" network inspect -f '{{.Id}}' bridge 2>/dev/null
    section devices
    if [ -e /dev/kfd ] && ls /dev/dri/renderD* >/dev/null 2>&1; then echo present; fi
    if [ -r /dev/kfd ] && [ -w /dev/kfd ]; then echo open_to_user; fi
    case $(stat -L -c %a /dev/kfd 2>/dev/null) in *[67]? | *[67]) echo open_to_group ;; esac
    case $("$engine" inspect -f '{{.Config.User}}:' "$container") in :* | 0:* | root:*) echo root_inside ;; esac
    ;;
esac
section log
"$engine" logs --tail "$log_lines" "$container" 2>&1 | tail -c "$log_bytes"
exit 0
