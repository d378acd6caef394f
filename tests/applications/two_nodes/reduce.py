"""Sums the ranks with mpi4py, and says how many of them share this rank's node."""
from mpi4py import MPI

world = MPI.COMM_WORLD
neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
total = world.allreduce(world.rank)
print(f"{world.rank} of {world.size}, with {neighbours} on {MPI.Get_processor_name()}, sums to {total}")
