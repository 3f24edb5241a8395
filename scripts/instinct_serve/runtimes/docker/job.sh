# One launch on one host, detached from whoever asked for it: claim, pull and download, run.
# job.py puts the settings and the functions create_claim, run_container, download_here and
# download_in_image before this text. It arrives on standard input, so that its secrets reach no file.

fail() {
    echo "$1" >"$folder/failed"
    exit 1
}

finish() {
    trap '' TERM
    kill 0
    if [ -n "$downloads_in_image" ]; then "$engine" rm -f "$job-download"; fi
    "$engine" volume rm "$job"
    rm -f "$folder/pulling" "$folder/downloading" "$folder/waiting"
    if [ -n "$started" ]; then rm -rf "$folder"; fi
} >/dev/null 2>&1

# A compare-and-swap under a lock that every user can take: the plan holds only if no launch
# has appeared since the host was probed. Claims are listed first, as they end after their container starts.
claim() {
    if [ -d /dev/dri ]; then exec 9</dev/dri; else exec 9</; fi
    flock 9 || exit 1
    seen=$("$engine" volume ls -q --filter label=instinct-serve.claim 9<&- &&
        "$engine" ps -aq --filter label=instinct-serve.plan 9<&-) || exit 1
    for id in $seen; do
        case " $known " in
        *" $id "*) ;;
        *) echo "instinct-job changed" $seen && exit ;;
        esac
    done
    make_folders && mkdir -m 700 "$folder" && echo $$ >"$folder/pid" || exit 1
    trap finish EXIT
    trap 'exit 143' TERM
    create_claim "$(cat /proc/sys/kernel/random/boot_id)" >/dev/null 9<&- || exit 1
    exec 9<&-
}

# Docker shows bytes only to a terminal.
pull() {
    if script --version 2>/dev/null | grep -q util-linux; then
        SHELL=/bin/sh script -qefc "stty cols 160 rows 50; exec $pull_command" /dev/null
    else
        eval "$pull_command"
    fi >"$folder/pull.log" 2>&1
}

disk_is_full() { tail -n 20 "$folder/download.log" | grep -qE 'No space left on device|Disk quota exceeded'; }

# Unless the disk is full, a failed download is not final: vLLM fetches what is missing, or its log says why not.
prepare() {
    if [ -n "$downloads" ]; then
        : >"$folder/downloading"
        { download_here || download_here || download_here; } >"$folder/download.log" 2>&1 &
        download=$!
    fi
    if [ -n "$pull_command" ]; then
        : >"$folder/pulling"
        pull &
        wait $! || fail pull
        rm -f "$folder/pulling" "$folder/pull.log"
    fi
    if [ -n "$downloads" ] && ! wait "$download"; then
        downloads_in_image=1
        disk_is_full || download_in_image >>"$folder/download.log" 2>&1 &
        wait $!
        disk_is_full && fail download
    fi
    rm -f "$folder/downloading"
}

# Ranks that start far apart time out waiting for each other.
await_other_ranks() {
    : >"$folder/waiting"
    deadline=$(($(date +%s) + barrier_seconds))
    until [ -e "$folder/go" ]; do
        [ "$(date +%s)" -lt "$deadline" ] || fail barrier
        sleep 0.5
    done
    rm -f "$folder/waiting"
}

# Someone who does not use this tool may have taken a GPU during a long download.
gpus_are_idle() {
    for node in $render_nodes; do
        used=$(cat "/sys/class/drm/$node/device/mem_info_vram_used" 2>/dev/null)
        [ "${used:-0}" -le "$busy_bytes" ] 2>/dev/null || return 1
    done
}

# With host networking Docker does not notice a clash, and the other server would answer in our place.
ports_are_free() {
    for port in $host_ports; do
        grep -qsE "^ *[0-9]+: [0-9A-F]+:$port [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6 && return 1
    done
    return 0
}

# The user's own token, else the host's, under the one name that the container is given.
choose_token() {
    for token in "$HF_TOKEN" "$HUGGING_FACE_HUB_TOKEN" "$(cat "$token_file")"; do
        token=$(printf %s "$token" | tr -d '[:space:]')
        [ -z "$token" ] || { export HF_TOKEN="$token" && return; }
    done
    unset HF_TOKEN
}

main() {
    choose_token
    claim
    echo "instinct-job claimed $("$engine" network inspect -f '{{.Id}}' bridge 2>/dev/null)"
    exec >"$folder/job.log" 2>&1
    prepare
    [ "$barrier_seconds" = 0 ] || await_other_ranks
    # What this launch replaces has served until now.
    [ -z "$leaving" ] || "$engine" rm -f $leaving >/dev/null
    patience=$release_seconds
    until gpus_are_idle; do
        [ "$patience" -gt 0 ] || fail gpus
        patience=$((patience - 1))
        sleep 1
    done
    ports_are_free || fail ports
    run_container >/dev/null || fail run
    started=1
}

started= downloads_in_image=
main </dev/null
