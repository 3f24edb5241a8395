# Where things lie on a host. The probe and the model look-up both start with this text, so they cannot disagree.

# Each of these sets `path`.
absolute() {
  case $1 in
    '~' | '~/'*) path=$HOME${1#?} ;;
    '~'*)
      owner=${1%%/*}
      path=$(getent passwd -- "${owner#?}" | cut -d: -f6)
      if [ "$path" ]; then path=$path${1#"$owner"}; else path=$PWD/$1; fi
      ;;
    /*) path=$1 ;;
    *) path=$PWD/$1 ;;
  esac
}

hf_home() { absolute "${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"; }

# The folder in which models--* lie, or will. $1 is --hf-cache, and $2 the Hub id that was asked for.
hub_cache() {
  hub_variable=${HF_HUB_CACHE:-$HUGGINGFACE_HUB_CACHE}
  if [ "$1$hub_variable" ]; then absolute "${1:-$hub_variable}"; else hf_home; fi
  root=${path%/}
  for path in "$root/hub" "$root"; do
    [ "$2" ] && [ "$(folders_of "$2" "$path")" ] && return
  done
  in_hub=$(ls -- "$root/hub" 2>/dev/null | grep -c '^models--')
  [ "$(ls -- "$root" 2>/dev/null | grep -c '^models--')" -gt "$in_hub" ] && return
  if [ "$in_hub" -gt 0 ] || [ -z "$1$hub_variable" ] || { [ "$1" ] && [ "${root##*/}" != hub ]; }; then path=$root/hub; fi
}

# A cache has one folder for each spelling of an id.
folders_of() { ls -- "$2" 2>/dev/null | grep -ixF -- "models--${1%%/*}--${1#*/}"; }
