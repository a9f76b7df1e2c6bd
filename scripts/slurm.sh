#!/usr/bin/env bash
# A real two-node Slurm on loopback, for testing the job scripts. Needs root, slurmctld, slurmd and munged.
#   scripts/slurm.sh start DIR [PORT]    then: export SLURM_CONF=DIR/slurm.conf
#   scripts/slurm.sh stop DIR
set -euo pipefail
[[ $# -ge 2 && $1 =~ ^(start|stop)$ ]] || { echo "usage: $0 start|stop DIR [PORT]" >&2; exit 2; }
mkdir -p "$2"
dir=$(realpath "$2") port=${3:-26817}
export PATH=$PATH:/usr/sbin SLURM_CONF=$dir/slurm.conf

if [[ $1 == stop ]]; then
  scancel --user="$(id -un)" 2>/dev/null || true
  for file in "$dir"/*.pid; do [[ -f $file ]] && kill "$(<"$file")" 2>/dev/null; done
  exit 0
fi

mkdir -p "$dir"/{state,node1,node2}
(umask 077 && head -c 1024 /dev/urandom >"$dir/munge.key")
munged --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" --pid-file="$dir/munge.pid" \
  --log-file="$dir/munge.log" --seed-file="$dir/munge.seed" 2>/dev/null
cat >"$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$port
SlurmUser=$(id -un)
AuthInfo=socket=$dir/munge.socket,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/%n.log
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
ReturnToService=2
KillWait=2
NodeName=node1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((port + 1)) CPUs=2
NodeName=node2 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((port + 2)) CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
slurmctld -c
slurmd -N node1
slurmd -N node2
for _ in {1..60}; do
  [[ $(sinfo --noheader --states=idle --format=%D 2>/dev/null) == 2 ]] && exit 0
  sleep 0.5
done
echo "Slurm did not come up; see the logs in $dir" >&2
exit 1
