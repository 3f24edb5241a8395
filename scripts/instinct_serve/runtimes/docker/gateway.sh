# Start a gateway, in place of the one that may be there. If the new one does not listen, the old one comes back.
# Its table, with the keys, comes on stdin. The words after the first four are those of `run`.
engine=$1 name=$2 old=$3 routes=$4
shift 4
table=$(cat)
trap '' HUP PIPE

listens() {
    for _ in $(seq 100); do
        "$engine" exec "$new" test -s /tmp/gateway/pid 2>/dev/null && return
        [ "$("$engine" inspect -f '{{.State.Status}}' "$new")" = running ] || return
        sleep 0.2
    done
    return 1
}

[ -z "$old" ] || "$engine" rename "$old" "$name.$old" || exit
# SIGQUIT lets the requests in flight finish.
if new=$("$engine" create --name "$name" --stop-signal SIGQUIT "$@") &&
    { [ -z "$old" ] || "$engine" stop -t 60 "$old"; } && "$engine" start "$new" && listens &&
    printf %s "$table" | "$engine" exec -i "$new" sh -c 'umask 077; cat >"$1.new" && mv "$1.new" "$1"' sh "$routes"; then
    [ -z "$old" ] || "$engine" rm -f "$old"
    exit 0
fi >/dev/null
{
    [ -z "$new" ] || { "$engine" logs --tail 3 "$new" >&2; "$engine" rm -f "$new"; }
    [ -z "$old" ] || { "$engine" rename "$old" "$name"; "$engine" start "$old"; }
} >/dev/null
exit 1
