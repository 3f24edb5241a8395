# One launch on one host, detached from whoever asked for it: claim, fetch, swap, and then commit or roll back.
# job.py puts the settings, the engine's commands and the other scripts before it. It arrives on standard input, so that
# its secrets reach no file. Its state is empty files, which a full disk still takes.

mark() { touch "$folder/$1"; }
fail() {
    mark "failed.$1"
    exit 1
}
# Whoever started the job may have stopped listening.
tell() { (echo instinct-job "$@"); }
# A signal is handled during `wait`, but only after a command in the foreground.
interruptibly() {
    "$@" &
    wait $!
}

finish() {
    trap '' TERM USR1 USR2
    kill 0
    if [ "$helpers" ]; then "$engine" rm -f $helpers; fi
    if [ "$swapping" ]; then roll_back; fi
    if [ "$our_models" ]; then note_models; fi
    if [ "$claims" ]; then release_claim; fi
    cd "$folder" && rm -f pulling downloading asking waiting draining restoring
    if [ "$is_done" ]; then rm -rf "$folder"; fi
} >/dev/null 2>&1

# A claim that outlived its job would hold the GPUs, so an engine that is restarting is waited for.
release_claim() {
    rm -f "$NOTICES.$job.claim"*
    tries=300
    until "$engine" volume rm "$job" || { left=$("$engine" volume ls -q --filter "name=$job") && [ -z "$left" ]; }; do
        [ "$tries" -gt 0 ] || return
        tries=$((tries - 1))
        sleep 1
    done
}

# It goes on for as long as the engine is down or the disk is full.
roll_back() {
    mark restoring
    tries=43200 unparked=$serving
    # A stop that was under way would undo the start, and a group's ranks only work if they start together.
    until "$engine" ps -q && { for old in $unparked; do park "$old"; done; unparked=; } && restore; do
        [ "$tries" -gt 0 ] || return
        tries=$((tries - 1))
        sleep 2
    done
    mark restored
}

post_claim() { post_notice claim $$ "$claim_notice"; }

# logind clears /dev/shm at a user's last logout.
keep_claim_posted() {
    while sleep 2 && kill -0 $$; do [ -e "$NOTICES.$job.claim" ] || post_claim; done
}

launches() {
    live_notices | cut -d' ' -f1
    $1 "$engine" volume ls -q --filter label=instinct-serve.claim &&
        $1 "$engine" ps -aq --filter label=instinct-serve.plan
} 9<&-

# A compare-and-swap under a lock that every user can take: the plan holds only if no launch has appeared since the
# host was probed. Claims are listed first, as they end after their container starts.
try_claim() {
    if [ -d /dev/dri ]; then exec 9</dev/dri; else exec 9</; fi
    interruptibly flock 9 || exit 1
    seen=$(launches "$briefly") || return
    for id in $seen; do
        case " $known $job " in
        *" $id "*) ;;
        *) tell changed $seen; is_done=1; exit ;;
        esac
    done
    claims=1
    create_claim "$(cat /proc/sys/kernel/random/boot_id)" >/dev/null 9<&-
}

# An engine that hangs must not keep the lock from other users, so it gets a few seconds under it, now and then.
claim() {
    ! timeout -s KILL 8 true 2>/dev/null || briefly="timeout -s KILL 8 $sudo"
    while engine_start=$("$engine" network inspect -f '{{.Id}}' bridge 2>/dev/null) || "$engine" ps -q >/dev/null || exit 1; do
        try_claim
        code=$?
        exec 9<&-
        [ $code = 137 ] || return $code
        interruptibly sleep 30
    done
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

# For `prune`: a model counts as ours only if its folder was not there before, and nobody has added to it since.
model_files() { (cd "$model_folder" && ls -i blobs snapshots | grep -v incomplete | cksum) 2>/dev/null; }
note_models() {
    printf '%s\n' "$our_models" | while IFS= read -r model_folder; do
        [ ! -d "$model_folder" ] || note model "$model_folder" "$(model_files)"
    done
}
list_our_models() {
    printf '%s\n' "$model_folders" | while IFS= read -r model_folder; do
        was=$(sed -n 2p "$(entry model "$model_folder")")
        if [ ! -e "$model_folder" ] || { [ "$was" ] && [ "$was" = "$(model_files)" ]; }; then printf '%s\n' "$model_folder"; fi
    done
}
entry() { printf %s/%s "$ledger" "$(printf %s "$2" | cksum | tr ' ' -).$1"; }
note() { mkdir -p "$ledger" && printf '%s\n' "$2" "$3" >"$(entry "$@")"; }

note_use() {
    echo "$model_folders $image " >"$folder/wants"
    [ -z "$fetches" ] || printf '%s\n' "$fetches" >"$folder/fetches"
    our_models=$(list_our_models)
    touch -c "$(entry image "$image")"
    if [ "$volume" ] && { [ -e "$(entry volume "$volume")" ] || ! "$engine" volume inspect "$volume" >/dev/null; }; then
        note volume "$volume"
    fi
} 2>/dev/null

# vLLM fetches what a failed download left, or its log says why not. But no working server is stopped for that.
prepare() {
    if [ -n "$downloads" ]; then
        mark downloading
        { download_here || download_here || download_here; } >"$folder/download.log" 2>&1 &
        download=$!
    fi
    if [ -n "$pull_command" ]; then
        mark pulling
        interruptibly pull || fail pull
        note image "$image" "$("$engine" image inspect -f '{{.Id}}' "$image")"
        rm -f "$folder/pulling" "$folder/pull.log"
    fi
    # A server that is to be replaced waits for the image's word. A download only gives time for it.
    if [ "$preflight" ] && { [ "$is_change" ] || [ "$downloads" = image ] || kill -0 "$download" 2>/dev/null; }; then
        helpers="$helpers $job-preflight"
        ask_image &
        asking=$!
    fi
    if [ -n "$downloads" ] && ! wait "$download"; then
        helpers="$helpers $job-download"
        disk_is_full || interruptibly download_in_image >>"$folder/download.log" 2>&1 || [ "$starts$is_change" = 1 ] ||
            has_no_downloader || fail download
        disk_is_full && fail download
    fi
    rm -f "$folder/downloading"
    if [ "$asking" ] && [ "$is_change" ]; then wait "$asking"; elif [ -e "$folder/asking" ]; then stop_asking; fi
    [ ! -e "$folder/failed.preflight" ] || exit 1
    ! grep -qsx "instinct-preflight kernel" "$folder/preflight.log" || release_seconds=60
}

ask_image() {
    mark asking
    gpus_are_idle || preflight=config
    [ -z "$briefly" ] || briefly="timeout --foreground -s KILL 300 $sudo"
    run_preflight "$preflight" >"$folder/preflight.log" 2>&1
    case $?:$(grep -sx "instinct-preflight kernel" "$folder/preflight.log") in
    0:*) ;;
    42:* | 134:?* | 139:?*) mark failed.preflight; drop_partial_files >/dev/null 2>&1; kill $$ ;;
    *) mark unasked; "$engine" rm -f "$job-preflight" >/dev/null 2>&1 ;;
    esac
    rm -f "$folder/asking"
}

stop_asking() {
    kill "$asking"
    rm -f "$folder/asking"
    "$engine" rm -f "$job-preflight" >/dev/null 2>&1 &
}

has_no_downloader() {
    [ "$downloads$starts" = image1 ] && grep -qs "No module named 'huggingface_hub'" "$folder/download.log"
}

# Ranks that start far apart time out waiting for each other.
await_other_ranks() {
    mark waiting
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

await_memory() {
    patience=$((release_seconds * 5))
    until gpus_are_idle; do
        [ "$patience" -gt 0 ] || return
        patience=$((patience - 1))
        sleep 0.2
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

keeper() { printf %s "$keeper" | "$engine" exec -i "$1" python3 -I -S - "$2" "$3"; }

# No rank stops its old server until all are ready to, and then they share one verdict.
link_ranks() {
    helpers="$helpers $job-link"
    { run_link >"$folder/link.log" 2>&1 && kill -USR1 $$ || { mark failed.peer; kill -USR2 $$; }; } &
    until grep -qsx linked "$folder/link.log"; do
        [ -z "$verdict" ] || exit 1
        sleep 0.1
    done
}

# What this launch replaces has served until now.
make_way() {
    "$engine" ps -q >/dev/null || fail run
    for old in $leaving; do
        case $(field "${old%%=*}" .State.Status 2>/dev/null) in
        running | paused | restarting) serving="$serving ${old%%=*}" && draining="$draining $old" ;;
        '') unread=$("$engine" ps -aq --filter "id=${old%%=*}") && [ -z "$unread" ] || fail run ;;
        *) "$engine" rm -f "${old%%=*}" >/dev/null 2>&1 ;;
        esac
    done
    [ -z "$serving" ] || mark draining
    for old in $draining; do
        [ -z "${old#*=}" ] || interruptibly keeper "${old%%=*}" drain "${old#*=}" >/dev/null 2>&1
    done
    [ -z "$links" ] || link_ranks
    [ -z "$serving$links" ] || swapping=1
    for old in $serving; do interruptibly park "$old" >/dev/null || fail run; done
    rm -f "$folder/draining"
}

# A command that waits for the launch holds a lease, and makes the checks itself.
is_watched() {
    read -r expiry session <"$folder/lease" && [ "$(date +%s)" -lt "$expiry" ] && kill -0 "$session"
} 2>/dev/null

judge() {
    keeper "$new" healthy "$address" >/dev/null 2>&1
    while is_watched; do sleep 1; done
    said=$(printf %s "$prover" | "$engine" exec -i "$new" python3 -I -S - prove "$address" 2>&1) && return
    printf '%s\n' "$said"
    sleep 3 # an engine that is dying has yet to log why
    [ "$(field "$new" .State.Running)" != true ] || mark failed.answer
    return 1
}

# Counters and clocks move in the log of a server that is stuck, too.
await_stall() {
    quiet=0
    while [ $quiet -lt "$stall_seconds" ] || is_watched; do
        sleep 10
        now=$("$engine" logs --tail 200 "$new" 2>&1 | sed 's/\([0-9]*%\)\|[0-9]/\1/g' | sort -u | cksum)
        "$engine" logs --tail 1 "$new" 2>&1 | grep -q '^Waiting for its turn' && before=
        if [ "$now" = "$before" ]; then quiet=$((quiet + 10)); else quiet=0 before=$now; fi
    done
    mark failed.stall
}

await_verdict() {
    { "$engine" wait "$new" >/dev/null 2>&1; kill -USR2 $$; } &
    [ -z "$address" ] || { judge && kill -USR1 $$ || kill -USR2 $$; } &
    [ -z "$swapping" ] || [ -z "$address" ] || { await_stall && kill -USR2 $$; } &
    until [ "$verdict" ]; do interruptibly sleep 1; done
    trap '' USR1 USR2
    [ ! -e "$folder/failed.answer" ] || is_done=
    [ "$verdict" = accept ] || exit 1
    trap '' TERM
    if [ "$links" ] && [ "$address" ]; then "$engine" kill -s USR1 "$job-link" && "$engine" wait "$job-link"; fi
    commit "$restart" || exit 1
    swapping= is_done=1
}

main() {
    choose_token
    trap ': "${verdict:=accept}"' USR1
    trap ': "${verdict:=reject}"' USR2
    make_folders && mkdir -m 700 "$folder" && echo $$ >"$folder/pid" || exit 1
    trap finish EXIT
    trap 'exit 143' TERM
    [ -z "$starts" ] || claim || exit 1
    tell claimed "$engine_start"
    exec >"$folder/job.log" 2>&1
    [ -z "$starts" ] || keep_claim_posted >/dev/null 2>&1 &
    note_use
    prepare
    [ "$starts" ] || { is_done=1 && exit; }
    [ "$barrier_seconds" = 0 ] || await_other_ranks
    # The engine would make an empty folder in place of a file that has gone since the plan was made.
    files_are_there >/dev/null || fail run
    make_way
    await_memory || fail gpus
    ports_are_free || fail ports
    [ -z "$verdict" ] || exit 1
    new=$(run_container) || fail run
    mark started
    post_server "$new"
    [ "$swapping" ] || is_done=1
    if [ "$swapping" ] || [ "$restart" != no ]; then await_verdict; fi
}

verdict= is_done= claims= helpers= swapping= serving= draining= our_models= engine_start= before= download= asking= briefly=
main </dev/null
