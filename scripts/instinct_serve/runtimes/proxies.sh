# Programs differ in which letter case of a proxy variable they read. $1 lists more hosts to reach directly.
export_proxies() {
    has_proxy=
    for pair in http_proxy:HTTP_PROXY https_proxy:HTTPS_PROXY all_proxy:ALL_PROXY; do
        eval "proxy=\${${pair%:*}:-\$${pair#*:}}"
        [ -z "$proxy" ] || { export "${pair%:*}=$proxy" "${pair#*:}=$proxy" && has_proxy=1; }
    done
    proxy=${no_proxy:-$NO_PROXY}
    [ "$has_proxy" ] || return 0
    [ "$proxy" = '*' ] || proxy="${proxy:+$proxy,}localhost,127.0.0.1,::1${1:+,$1}"
    export no_proxy="$proxy" NO_PROXY="$proxy"
}
