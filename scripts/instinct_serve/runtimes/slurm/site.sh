# What every script that starts something under Slurm begins with.

load_modules() {
    (($#)) || return 0
    local path=$PATH
    type module &>/dev/null || { . /etc/profile; PATH=$PATH:$path; } >/dev/null
    module load "$@"
}

# sbatch and srun hand on the whole environment, and a site may archive it. A job that this shell is in must not shape the new one.
clean_environment() {
    local name
    for name in $(compgen -e); do
        case $name in
        SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT) ;;
        SLURM_* | *_VISIBLE_DEVICES | *TOKEN | *SECRET | *PASSWORD | *_KEY) unset "$name" ;;
        esac
    done
    unset "$@"
}
