# End one rank of a launch: its job first, so that it starts nothing afterwards, then its container.
engine=$1 job=$2 folder=$3 container=$4 owner=$5 drain_address=$6 keeper=$7 gently=$8

if [ -n "$job" ] && [ ! -d "$folder" ]; then
    # It has ended, or it is a job of format 1 that still waits for its claim.
    for pid in $(processes); do
        case $(tr '\0' ' ' <"/proc/$pid/cmdline") in "sh -s $job "* | "flock 9 ") kill "$pid" ;; esac
    done
elif [ -n "$job" ]; then
    # A command that is waiting for the job must not take its end for a fault, and start it again.
    touch "$folder/stopped"
    drop_partial_files
    job_lives && kill "$pid"
    tries=300
    while job_lives && [ "$tries" -gt 0 ]; do
        [ -e "$folder/restoring" ] || tries=$((tries - 1))
        sleep 0.1
    done
    kill -9 $(processes)
fi >/dev/null 2>&1
[ -z "$job" ] || "$engine" volume rm "$job" >/dev/null 2>&1
[ -z "$job" ] || restore >/dev/null || exit 1

if [ -n "$container" ]; then filter=id=$container; else filter=label=instinct-serve.job=$job; fi
ours() { "$engine" ps -aq --filter "$filter" --filter "label=instinct-serve.owner=$owner"; }
found=$(ours) || exit 1
if [ -n "$found" ]; then
    [ -z "$drain_address" ] || "$engine" exec $found python3 -I -S -c "$keeper" drain "$drain_address" >/dev/null 2>&1
    [ "$drain_address" ] || await_turn $found
    [ -z "$gently" ] || "$engine" stop -t $STOP_SECONDS $found >/dev/null
    "$engine" rm -f $found >/dev/null || { sleep 2; [ -z "$(ours)" ]; } || exit 1
fi
[ -z "$job" ] || { rm -f "$NOTICES.$job".* 2>/dev/null; rm -rf "$folder"; }
