# The batch script. It runs the try that the file `next` names, so a mended or changed server needs no new job.
# scripts.py puts the #SBATCH lines and the settings before this text.

wanted() { cat "$allocation/next" 2>/dev/null; }

stop_step() {
    scancel --quiet --signal=TERM "$(cat "$try/step")"
    for _ in {1..150}; do kill -0 "$step" || break; sleep 0.2; done
    kill "$step"
    wait "$step"
} 2>/dev/null

# Only a server that has been proved, and that got as far as serving this time: a loop of failed starts wastes the job.
may_restart() {
    grep -qsvx no "$try/restart" && grep -qs 'Application startup complete' "$try/log.0"
}

run() {
    local id=$1 try=$tries/$1 step code
    rm -f "$try"/{parked,first,step}
    [[ ! -e $try/log.0 ]] || mv "$try/log.0" "$try/log.before"
    bash "$try/try.sh" head >"$try/job.log" 2>&1 </dev/null &
    step=$!
    while kill -0 $step 2>/dev/null; do
        [[ $(wanted) == "$id" ]] || { touch "$try/parked" 2>/dev/null; stop_step; return; }
        sleep 0.5
    done
    wait $step
    code=$?
    sleep 1 # if Slurm is ending the job, that is the cause
    if may_restart; then
        echo >>"$try/restarts"
    else
        echo $code >"$try/exit"
        [[ ! -e $try/fallback ]] || cp "$try/fallback" "$allocation/next"
    fi
}

trap 'touch "$allocation/ended"' EXIT
trap 'exit 143' TERM
touch "$allocation/began" || exit
idle_since=$SECONDS
while [[ -d $allocation ]] && ((SECONDS - idle_since < idle_seconds)); do
    id=$(wanted)
    if [[ $id && -d $tries/$id && ! -e $tries/$id/exit ]]; then
        run "$id"
        idle_since=$SECONDS
    else
        sleep 0.5
    fi
done
