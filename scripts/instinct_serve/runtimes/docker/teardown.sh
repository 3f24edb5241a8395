# End one rank of a launch: its job first, so that it starts nothing afterwards, then its container.
engine=$1 job=$2 folder=$3 container=$4 owner=$5 drain_address=$6 keeper=$7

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

if [ -n "$job" ] && [ ! -d "$folder" ]; then
    # It has ended, or it is a job of format 1 that still waits for its claim.
    for pid in $(processes); do
        case $(tr '\0' ' ' <"/proc/$pid/cmdline") in "sh -s $job "* | "flock 9 ") kill "$pid" ;; esac
    done
elif [ -n "$job" ]; then
    # A command that is waiting for the job must not take its end for a fault, and start it again.
    touch "$folder/stopped"
    if [ -e "$folder/downloading" ]; then
        sh -c "$partial_files" sh $(processes)
        "$engine" exec "$job-download" sh -c "$partial_files" sh 1
    fi
    job_lives && kill "$pid"
    tries=300
    while job_lives && [ "$tries" -gt 0 ]; do
        [ -e "$folder/restoring" ] || tries=$((tries - 1))
        sleep 0.1
    done
    kill -9 $(processes)
    "$engine" volume rm "$job"
fi >/dev/null 2>&1
[ -z "$job" ] || restore >/dev/null || exit 1

if [ -n "$container" ]; then filter=id=$container; else filter=label=instinct-serve.job=$job; fi
ours() { "$engine" ps -aq --filter "$filter" --filter "label=instinct-serve.owner=$owner"; }
found=$(ours) || exit 1
if [ -n "$found" ]; then
    [ -z "$drain_address" ] || "$engine" exec $found python3 -I -S -c "$keeper" drain "$drain_address" >/dev/null 2>&1
    [ -z "$keeper" ] || "$engine" stop -t $STOP_SECONDS $found >/dev/null
    "$engine" rm -f $found >/dev/null || { sleep 2; [ -z "$(ours)" ]; } || exit 1
fi
[ -z "$job" ] || rm -rf "$folder"
