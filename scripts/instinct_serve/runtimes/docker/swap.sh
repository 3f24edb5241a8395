# Put a replaced container aside, and bring it back or let it go. All is read from the containers' names, so any of
# these can be repeated, by the job or by a later command. They need `engine`, `runtime`, `job` and `keeper`.
#   NAME.replaced.POLICY.JOB   stopped, and can be resumed
#   NAME.failed.JOB            the container of a change that was rolled back, kept for its log

# vLLM gives ROCm 15 s to free its memory, which a kill can leave held.
STOP_SECONDS=30

of_job() { "$engine" ps -aq --filter "label=instinct-serve.job=$job" --filter label=instinct-serve.plan; }
parked() {
    listed=$("$engine" ps -a --format '{{.State}} {{.Names}}' --filter "name=replaced.*$job") &&
        printf '%s\n' "$listed" | sed '/^dead /d; /^removing /d; s/.* //'
}
field() { "$engine" inspect -f "{{$2}}" "$1"; }
name_of() { field "$1" .Name | sed 's,^/,,; s/\.replaced\.[a-z-]*\.instinct-[0-9a-f]*$//'; }

# With `always`, the engine itself starts it after a reboot or its own restart, when no job is left to.
park() {
    case $(field "$1" .Name) in *".$job") ;; *)
        policy=$(field "$1" .HostConfig.RestartPolicy.Name) &&
            "$engine" rename "$1" "$(name_of "$1").replaced.${policy:-no}.$job" || return
        ;;
    esac
    "$engine" update --restart always "$1" 2>/dev/null
    "$engine" stop -t $STOP_SECONDS "$1"
}

# A slice that stops without draining still waits for a neighbour that is starting.
await_turn() {
    [ "$("$engine" ps -q --filter "id=$1" --filter label=instinct-serve.memory-mib)" ] || return 0
    "$engine" exec "$1" python3 -I -S -c "$keeper" turn 127.0.0.1:8000
} >/dev/null 2>&1

restore() {
    olds=$(parked) && new=$(of_job) || return
    [ "$olds" ] || return 0
    if [ "$new" ]; then
        await_turn "$new"
        "$engine" stop -t $STOP_SECONDS "$new" || return
        case $(field "$new" .Name) in *".failed.$job") ;; *) "$engine" rename "$new" "$(name_of "$new").failed.$job" ;; esac
        await_memory
    fi
    for old in $olds; do
        policy=${old%".$job"}
        # On a full disk, the failed container's files may be what is in the way.
        "$engine" start "$old" || { [ "$new" ] && "$engine" rm -f "$new" && "$engine" start "$old"; } || return
        "$engine" update --restart "${policy##*.}" "$old" 2>/dev/null
        "$engine" rename "$old" "${old%.replaced.*}" || return
        post_server "${old%.replaced.*}"
    done
}

# $1 is the restart policy. An engine that cannot set one on a running container leaves it without.
commit() {
    olds=$(parked) && new=$(of_job) && [ "$new" ] || return
    case $("$engine" inspect -f '{{.State.Running}}{{.Name}}' "$new") in true*".failed.$job" | false*) return 1 ;; esac
    [ "$1" = no ] || "$engine" update --restart "$1" "$new" 2>/dev/null
    # A removal that fails half-way leaves nothing to go back to.
    [ -z "$olds" ] || "$engine" rm -f $olds || { olds=$(parked) && [ -z "$olds" ]; }
}

# For those who cannot ask this engine. Its pid means something here only if it is a container's first process.
post_server() (
    about='{{json .Id}},{{json .Name}},{{json .Config.Labels}}'
    "$engine" inspect -f "{{.State.Pid}} {{json (index .Config.Labels \"instinct-serve.job\")}} $about" "$1" | {
        read -r pid job about && grep -qE '^NSpid:.*[0-9][[:space:]]1$' "/proc/$pid/status" && job=${job#?} && job=${job%?} &&
            [ "$job" ] && post_notice server "$pid" "[\"$runtime\",$about]"
    }
    exit 0
) 2>/dev/null

await_memory() { :; }
job_lives() { pid=$(cat "$folder/pid" 2>/dev/null) && [ "$pid" ] && grep -qs -- "$job" "/proc/$pid/cmdline"; }

# Whatever the job started has inherited this variable, also if the job itself was killed outright.
# Podman's monitor of a container has too, and must not be hit: it may be that of the server which was brought back.
processes() {
    for pid in $(grep -lsF "INSTINCT_JOB=$job" /proc/[0-9]*/environ | cut -d/ -f3); do
        grep -qsE '^(conmon|slirp4netns|pasta|rootlessport)' "/proc/$pid/comm" || echo "$pid"
    done
}

# huggingface_hub gives each process its own partial files, which no later download resumes or removes.
partial_files='for pid; do for open in /proc/$pid/fd/*; do
    file=$(readlink "$open")
    case ${file##*/} in *.????????.incomplete) rm -f "$file" ;; esac
done; done'

drop_partial_files() {
    [ -e "$folder/downloading" ] || return 0
    sh -c "$partial_files" sh $(processes)
    "$engine" exec "$job-download" sh -c "$partial_files" sh 1
}
