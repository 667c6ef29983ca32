# Hands its arguments to the server of npu.py, and exits with the code of that run.
requests=$1
shift
mkfifo "$requests.$$"
(echo "$$ $requests.$$ $*" >"$requests") # in a subshell, so that this one's output stays in place
exit "$(cat "$requests.$$")"
