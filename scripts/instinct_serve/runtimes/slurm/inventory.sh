# What Slurm offers, and this user's launches. probe.py puts paths.sh and probe.sh before this text.

runtime_parts() { parts="partitions tries"; }

read_partitions() {
  command -v sbatch >/dev/null || return 0
  say command sbatch
  unset SINFO_PARTITION SINFO_STATES
  [ -z "$SBATCH_PARTITION" ] || say usual_partition "$SBATCH_PARTITION"
  sinfo -h -e -o 'nodes %P|%a|%l|%D|%c|%m|%G|%f'
}

read_tries() {
  command -v sbatch >/dev/null || return 0
  absolute "${XDG_CACHE_HOME:-$HOME/.cache}/instinct-serve/slurm"
  for file in "$path"/hardware/*; do
    [ ! -f "$file" ] || say hardware "${file##*/} $(cat "$file")"
  done
  for try in "$path"/tries/*; do
    [ -s "$try/labels" ] || continue
    allocation=$(cat "$try/allocation" 2>/dev/null)
    say try "${try##*/}|$(cat "$allocation/job_id" 2>/dev/null)|$(stat -c %Y "$try/labels" "$try/preparing" 2>/dev/null | xargs)|$(ls "$try" | xargs)|$(cat "$try/fallback" 2>/dev/null)|$(cat "$try/labels")"
    has_tries=1
  done
  say now "$(date +%s)"
  [ -z "$has_tries" ] || env -u SQUEUE_PARTITION -u SQUEUE_ACCOUNT squeue -h -a -t PD,CF,R,S -u "$(id -u)" -o 'job %i %j'
}
