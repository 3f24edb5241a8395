# End one try. Its job ends too, unless another try is to follow or the server that it replaced comes back.
try=$tries/$2 name=$3 keeps_job=$4

if [[ -d $try ]]; then
    touch "$try/stopped"
    for _ in {1..1300}; do prepares "$try" || break; sleep 0.1; done
    if read -r allocation 2>/dev/null <"$try/allocation"; then
        next=$(cat "$allocation/next" 2>/dev/null)
        if read -r old 2>/dev/null <"$try/fallback" && [[ -d $tries/$old ]]; then
            set_next "$old" || exit
        elif [[ $next && $next != "$2" && -d $tries/$next ]]; then
            : # the job is another try's by now
        elif [[ $keeps_job ]] && read_job && [[ $(ask_slurm) == RUNNING* ]]; then
            set_next "" || exit
        else
            end_allocation || exit
        fi
    fi
    rm -rf "$try" 2>/dev/null || { sleep 1; rm -rf "$try"; } || exit
fi
[[ $keeps_job ]] || for allocation in "$root"/allocations/*; do
    read_job && [[ $job_name == "$name" ]] || continue
    next=$(cat "$allocation/next")
    [[ $next && -d $tries/$next ]] || end_allocation || exit
done
exit 0
