# shellcheck shell=bash
# What the launch scripts share. A first argument of --dry_run prints commands instead of running them.

dry_run=false
if [[ ${1:-} == --dry_run ]]; then
    dry_run=true
    shift
fi

# Its arguments as one line, which bash reads back as the same words.
quoted() {
    local line
    printf -v line '%q ' "$@"
    printf '%s\n' "${line% }"
}

perform() {
    if $dry_run; then quoted "$@"; else "$@"; fi
}

refuse() {
    printf '%s\n' "$1" >&2
    exit 2
}

# Ends with the calling script's opening comment.
usage() {
    refuse "$(sed -n '2,/^set /s/^# \{0,1\}//p' "$0")"
}
