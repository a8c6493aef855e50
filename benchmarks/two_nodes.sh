#!/usr/bin/env bash
# Runs a command on two "machines": new network namespaces, joined by a rate-limited veth pair.
#   benchmarks/two_nodes.sh 1gbit launch/multinode.sh train.steps=10
# The namespaces and every process in them end with this script. The host's network is out of their reach.
set -euo pipefail

if [[ $1 != --inside ]]; then
    exec unshare --user --map-root-user --net --pid --mount-proc --kill-child "$BASH" "$0" --inside "$@"
fi
(($$ == 1)) || exit 2
rate=$2
shift 2
PATH=$PATH:/usr/sbin:/sbin
export NNODES=2 NPROC=1 MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=veth-bench

# This process holds node 1's namespace, and writes its id once it is in there.
read -r holder < <(unshare --net sh -c 'echo $$; exec sleep infinity')
nodes=($$ "$holder")
ip link add name veth-bench type veth peer name veth-bench netns "$holder"
for rank in 0 1; do
    nsenter --net --target "${nodes[rank]}" sh -ec "
        ip link set lo up
        ip address add 10.0.0.$((rank + 1))/24 dev veth-bench
        ip link set veth-bench mtu 9000 up
        tc qdisc add dev veth-bench root tbf rate $rate burst 64kb limit 8mb"
done
# A node that fails must not leave the other waiting.
trap "exit 1" USR1
commands=()
for rank in 0 1; do
    NODE_RANK=$rank nsenter --net --target "${nodes[rank]}" "$@" || kill -USR1 $$ &
    commands+=($!)
done
wait "${commands[@]}"
