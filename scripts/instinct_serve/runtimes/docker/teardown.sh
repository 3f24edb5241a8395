# End one rank of a launch: its job first, so that it starts nothing afterwards, then its container.
engine=$1 job=$2 folder=$3 container=$4 owner=$5 grace=$6

# Whatever the job started has inherited this variable, also if the job itself was killed outright.
processes() { grep -lsF "INSTINCT_JOB=$job" /proc/[0-9]*/environ | cut -d/ -f3; }
lives() { [ -n "$pid" ] && grep -qs -- "$job" "/proc/$pid/cmdline"; }

# huggingface_hub gives each process its own partial files, which no later download resumes or removes.
partial_files='for pid; do for open in /proc/$pid/fd/*; do
    file=$(readlink "$open")
    case ${file##*/} in *.????????.incomplete) rm -f "$file" ;; esac
done; done'

if [ -n "$job" ] && [ ! -d "$folder" ]; then
    # It has ended, or it still waits for its claim. Podman's monitor of a running container must not be hit.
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
    pid=$(cat "$folder/pid")
    lives && kill "$pid"
    tries=300
    while lives && [ "$tries" -gt 0 ]; do tries=$((tries - 1)); sleep 0.1; done
    kill -9 $(processes)
    "$engine" volume rm "$job"
fi >/dev/null 2>&1

if [ -n "$container" ]; then filter=id=$container; else filter=label=instinct-serve.job=$job; fi
ours() { "$engine" ps -aq --filter "$filter" --filter "label=instinct-serve.owner=$owner"; }
found=$(ours) || exit 1
if [ -n "$found" ]; then
    [ "$grace" = 0 ] || "$engine" stop -t "$grace" $found >/dev/null
    "$engine" rm -f $found >/dev/null || { sleep 2; [ -z "$(ours)" ]; } || exit 1
fi
[ -z "$job" ] || rm -rf "$folder"
