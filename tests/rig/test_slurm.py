from rig.slurm import scripted_sandbox


def test_an_ordinary_user_runs_a_container_on_each_node_from_a_bare_login_node(slurm):
    assert slurm.run("sh", "-c", "ls /dev/kfd || command -v docker podman amd-smi").stdout == ""
    inside = ["sh", "-c", 'echo "$(hostname) $(id -u) $ROCR_VISIBLE_DEVICES $(ls /dev/kfd)"']
    for image in ([scripted_sandbox()], ["--unsquash", slurm.sif()]):
        ran = slurm.run("srun", "-N2", "--gpus-per-node=2", "apptainer", "exec", *image, *inside)
        assert sorted(ran.stdout.splitlines()) == ["node1 2001 0,1 /dev/kfd", "node2 2001 0,1 /dev/kfd"], ran.stderr
