# List what this user's jobs have brought onto the host, by the ledger that job.sh keeps; or remove one item.
engine=$1 state=$2
read -r doomed # not an argument, or this script would count as a process that uses it

ids=$("$engine" ps -aq) && claims=$("$engine" volume ls -q --filter label=instinct-serve.claim) || exit 1
fields='{{.Name}} {{.Image}} {{json .Config.Cmd}} {{json .Config.Entrypoint}} {{json .Config.Env}} {{json .Mounts}}'
users=$(
    [ -z "$ids" ] || "$engine" container inspect -f "$fields" $ids || exit
    [ -z "$claims" ] || "$engine" volume inspect -f '{{index .Labels "instinct-serve.name"}} {{json .Labels}}' $claims
) || exit 1

# A name counts only as a whole word: Qwen3-8B is not used by Qwen3-8B-FP8.
user_of() {
    word="$(printf %s "$1" | sed 's/[.]/[.]/g')([^A-Za-z0-9._-]|\$)"
    printf '%s\n' "$users" | grep -iE -m 1 -- "$word" | sed 's,^/,,; s/ .*//' | grep . && return
    for job in "$state"/jobs/*; do
        pid=$(cat "$job/pid" 2>/dev/null) && [ -d "/proc/$pid" ] && grep -qsiE -- "$word" "$job/wants" && echo a job && return
    done
    [ "$2" ] && printf '%s\n' "$word" | grep -lsaiE -f - /proc/[0-9]*/cmdline /proc/[0-9]*/maps |
        cut -d/ -f3 | sed -n '1s/^/process /p' | grep .
}

for entry in "$state"/fetched/*.*; do
    { read -r name && read -r identity; } 2>/dev/null <"$entry" || continue
    [ -z "$doomed" ] || [ "$doomed" = "$name" ] || continue
    kind=${entry##*.} size=
    case $kind in
    model)
        now=$( (cd "$name" && ls -i blobs snapshots | grep -v incomplete | cksum) 2>/dev/null)
        [ "$now" ] && [ "$now" = "$identity" ] || continue
        folder=${name##*/}
        user=$(user_of "$(echo "${folder#models--}" | sed 's,--,/,')" $kind || user_of "$folder" $kind)
        size=$(($(du -sk -- "$name" 2>/dev/null | cut -f1) * 1024))
        ;;
    image)
        [ "$("$engine" image inspect -f '{{.Id}}' "$name" 2>/dev/null)" = "$identity" ] || continue
        user=$(user_of "${identity#sha256:}" || user_of "$name")
        size=$("$engine" image inspect -f '{{.Size}}' "$name")
        ;;
    volume)
        folder=$("$engine" volume inspect -f '{{.Mountpoint}}' "$name" 2>/dev/null) || continue
        user=$(user_of "$name")
        [ ! -r "$folder" ] || size=$(($(du -sk -- "$folder" 2>/dev/null | cut -f1) * 1024))
        ;;
    esac
    if [ -z "$doomed" ]; then
        printf '%s\t%s\t%s\t%s\t%s\n' "$kind" "$(stat -c %Y "$entry")" "$size" "$user" "$name"
        continue
    fi
    [ -z "$user" ] || { echo "$user uses it now" >&2 && exit 1; }
    case $kind in
    model)
        [ -z "$(find "$name" -type d ! -writable | head -n 1)" ] || { echo "its files belong to another user" >&2 && exit 1; }
        rm -rf -- "$name"
        ;;
    image) "$engine" rmi "$name" ;;
    volume) "$engine" volume rm "$name" ;;
    esac >/dev/null && rm -f "$entry"
    exit
done
[ -z "$doomed" ] || { echo "it has changed since it was listed" >&2 && exit 1; }
