# The engine's share of hosts/probe.sh.

runtime_parts() {
  export GOGC=off # the engine's client lives for milliseconds
  export ENGINE= parts=
  for candidate in $ENGINES; do
    command -v $candidate >/dev/null && ENGINE=$SUDO$candidate parts="engine containers images"
  done
  parts="$parts launches $MORE_PARTS"
}

read_engine() {
  say command "${ENGINE#"$SUDO"}"
  info=$($ENGINE info --format '{{json .}}')
  code=$?
  printf '%s\n' "$info"
  case $info in
    *'"DockerRootDir":'*) store=${info#*'"DockerRootDir":'} ;;
    *'"graphRoot":'*) store=${info#*'"graphRoot":'} ;;
    *) return $code ;;
  esac
  store=${store#*'"'}
  store=${store%%'"'*}
  [ "$store" ] || return $code
  # With the containerd image store, the system's Docker keeps images in containerd's own folder.
  case $info in
    *name=rootless*) ;;
    *io.containerd.snapshotter*) [ -d "$store/containerd" ] || store=/var/lib/containerd ;;
  esac
  disk "$store"
  return $code
}

read_images() { $ENGINE images --digests --format 'image {{.Repository}} {{.Tag}} {{.Digest}} {{.ID}}'; }

# Claims come first: one is removed only after its container exists, so a launch is always seen as one or the other.
read_containers() {
  first_line boot /proc/sys/kernel/random/boot_id
  volumes=$($ENGINE volume ls -q --filter label=instinct-serve.claim) || return
  if [ "$volumes" ]; then
    $ENGINE volume inspect --format 'claim {{json (index .Labels "instinct-serve.pid")}} {{json .Labels}}' $volumes 2>&1 |
      while read -r word pid labels; do
        if [ "$word" != claim ]; then
          say "$word" "$pid $labels"
        elif pid=${pid#?} && lives "${pid%?}"; then
          say claim "$labels"
        fi
      done
  fi
  list_containers $ENGINE
}

list_containers() {
  ids=$("$@" ps -aq --no-trunc) || return
  [ "$ids" ] || return 0
  fields='{{json .ID}},{{json .Name}},{{json .State.Status}},{{json .Config.Labels}}'
  fields=$fields',{{json .HostConfig.PortBindings}},{{json .NetworkSettings.Ports}},{{json .HostConfig.Devices}}'
  fields=$fields',{{json .Mounts}},{{json .Created}}'
  "$@" container inspect --format "container [$fields]" $ids
}
