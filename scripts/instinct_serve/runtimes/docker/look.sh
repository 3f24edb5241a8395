# One look at one rank of a launch. Each section opens with a line "MARKER name".
engine=$1 job=$2 folder=$3 container=$4 marker=$5 model_cache=$6 patience=$7 log_lines=$8 log_bytes=$9
lease_seconds=${10}

section() { printf '\n%s %s\n' "$marker" "$1"; }
prepares() { job_lives && [ ! -e "$folder/started" ]; }

if [ "$lease_seconds" -gt 0 ] && job_lives; then
    echo "$(($(date +%s) + lease_seconds)) $INSTINCT_SESSION" >"$folder/lease.new" && mv "$folder/lease.new" "$folder/lease"
fi 2>/dev/null
while [ "$patience" -gt 0 ] && prepares; do
    patience=$((patience - 1))
    sleep 0.1
done

if [ -n "$job" ] && [ -s "$folder/fetches" ]; then
    section downloaded_kib
    total=0
    while IFS= read -r fetched; do
        kib=$(du -skL "$fetched/blobs" 2>/dev/null | cut -f1)
        total=$((total + ${kib:-0}))
    done <"$folder/fetches"
    echo $total
elif [ -d "$model_cache" ]; then
    section downloaded_kib
    du -skL "$model_cache/blobs" 2>/dev/null | cut -f1
fi
if prepares; then is_preparing=1; else is_preparing=; fi
if [ "$is_preparing" ] || job_lives; then lives=1; else lives=; fi
if [ -n "$job" ] && [ -d "$folder" ]; then
    section job
    [ -z "$is_preparing" ] || echo preparing
    [ -z "$lives" ] || echo lives
    ls "$folder" | grep -v "^lease"
    section failed
    cat "$folder/failed" 2>/dev/null
    section pull
    tail -c 32768 "$folder/pull.log" 2>/dev/null
    section download
    tail -c 8192 "$folder/download.log" 2>/dev/null
    section preflight
    [ ! -e "$folder/failed.preflight" ] || tail -c 65536 "$folder/preflight.log"
    section run
    tail -c 8192 "$folder/job.log" 2>/dev/null
fi
[ -z "$is_preparing" ] || exit 0

if [ -n "$container" ]; then filter=id=$container; else filter=label=instinct-serve.job=$job; fi
if ! found=$("$engine" ps -aq --filter "$filter" --filter label=instinct-serve.plan 2>&1); then
    section engine_down
    echo "$found"
    exit 0
fi
container=$(echo "$found" | grep -E '^[0-9a-f]{12,}$' | head -n 1)
[ -n "$container" ] || exit 0
fields='{{.Id}} {{.State.Status}} {{.State.ExitCode}} {{.State.OOMKilled}} {{.RestartCount}} {{.Name}}
{{.State.FinishedAt}}
{{.State.StartedAt}}
{{.HostConfig.RestartPolicy.Name}}
{{json (index .Config.Labels "instinct-serve.secrets")}}
{{json .Config.Env}}'
if ! state=$("$engine" inspect -f "$fields" "$container"); then
    [ -z "$("$engine" ps -aq --filter "id=$container" 2>&1)" ] # it has just been removed
    exit
fi
section container
printf '%s\n' "$state"
section now
date +%s
case ${state#* } in
running*)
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
