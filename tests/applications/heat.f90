! Heat diffusing through a plate, for the number of seconds in the first argument.
module plate
  implicit none
contains
  subroutine diffuse(old, new)
    real(8), intent(in) :: old(:, :)
    real(8), intent(inout) :: new(:, :)
    integer :: i, j
    do j = 2, size(old, 2) - 1
      do i = 2, size(old, 1) - 1
        new(i, j) = (old(i - 1, j) + old(i + 1, j) + old(i, j - 1) + old(i, j + 1)) / 4
      end do
    end do
  end subroutine
end module

program heat
  use plate
  implicit none
  real(8), allocatable :: a(:, :), b(:, :)
  real :: seconds, used
  character(16) :: argument
  call get_command_argument(1, argument)
  read (argument, *) seconds
  allocate (a(1000, 1000))
  call random_number(a)
  b = a
  used = 0
  do while (used < seconds)
    call diffuse(a, b)
    call diffuse(b, a)
    call cpu_time(used)
  end do
  print *, sum(a)
end program
