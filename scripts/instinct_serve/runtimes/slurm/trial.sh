# Would the job be taken, and can it run? Changes nothing. trial.py puts the settings and site.sh before this text.

say() { printf '%s %s\n' "$1" "$2"; }

clean_environment "${secret_names[@]}"
if [[ $asks_slurm ]]; then
    said=$(SLURM_TIME_FORMAT=%s timeout 40 sbatch --test-only "${options[@]}" --wrap true 2>&1)
    say code $?
    sed 's/^/sbatch /' <<<"$said"
fi
if ! load_modules "${modules[@]}" &>/dev/null; then
    say modules "$(load_modules "${modules[@]}" 2>&1 | xargs -d '\n')"
fi
say apptainer "$(command -v apptainer || command -v singularity)"
if [[ -r $image ]]; then say image there; fi
existing=${image%/*}
while [[ $existing && ! -e $existing ]]; do existing=${existing%/*}; done
say disk_path "${image%/*}"
stat -L -c 'disk_id %d' "$existing/"
stat -f -c 'disk_blocks %a %S %b' "$existing/"
if [[ -w $existing/ ]]; then say writable yes; fi
say real_image "$(realpath -m "$image")"
say real_cache "$(realpath -m "$hub_cache")"
say real_home "$(realpath -m "$HOME")"
