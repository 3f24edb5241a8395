# A notice tells every user of a host what a launch holds, whichever runtime each of them can use. It is one line,
#   PLACE PID START ["RUNTIME", "ID", "NAME", {LABELS}]
# in the file NOTICES.JOB.claim or NOTICES.JOB.server, and counts only while that very process lives.
NOTICES=/dev/shm/instinct-serve

# Where a pid means what it means here. Containers can share /dev/shm with their host.
this_place() { echo "$(cat /proc/sys/kernel/random/boot_id)-$(readlink /proc/self/ns/pid)"; }

# Sets `started_at`, which is empty where the process is hidden. Fails if there is none.
lives() {
    started_at=
    case $1 in '' | 0* | *[!0-9]*) return 1 ;; esac
    if { read -r stat <"/proc/$1/stat"; } 2>/dev/null; then
        set -- ${stat##*) }
        started_at=${20}
        case $1 in Z | X) return 1 ;; *) return 0 ;; esac
    fi
    # With hidepid, another user's process shows only in that it may not be signalled.
    answer=$(LC_ALL=C kill -0 "$1" 2>&1) && return 0
    case $answer in *ermitted*) return 0 ;; *) return 1 ;; esac
}

# post_notice claim|server PID JSON
post_notice() (
    lives "$2" && umask 022 && set -C || exit
    printf '%s\n' "$(this_place) $2 $started_at $3" >"$NOTICES.$job.$1.$$" && mv -f "$NOTICES.$job.$1.$$" "$NOTICES.$job.$1"
)

# A line for each: JOB claim|server mine|theirs JSON. Claims come first, as they end after their server starts.
live_notices() (
    for kind in claim server; do
        for file in "$NOTICES".*."$kind"; do
            [ -f "$file" ] && [ ! -L "$file" ] || continue
            here=${here:-$(this_place)} whose=theirs name=${file#"$NOTICES".}
            case ${name%.*} in *[!a-z0-9-]*) continue ;; esac
            [ ! -O "$file" ] || whose=mine
            head -c 65536 "$file" 2>/dev/null | {
                read -r place pid start about && [ "$place" = "$here" ] && lives "$pid" &&
                    [ "${started_at:-$start}" = "$start" ] && printf '%s\n' "${name%.*} $kind $whose $about"
            }
        done
    done
    exit 0
)
