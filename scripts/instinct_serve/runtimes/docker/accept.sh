# The new container has passed its checks. Its job commits it; with no job left, this does.
engine=$1 job=$2 folder=$3 policy=$5

while job_lives; do
    kill -USR1 "$pid"
    sleep 0.05
done
commit "$policy" >/dev/null && rm -rf "$folder"
