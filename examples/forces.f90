! Prints the energy of atoms on a helix, and then each one's position and force. See forces.py.
program forces
  use, intrinsic :: iso_fortran_env, only: real64
  use potential_module
  implicit none
  type(ingot_model) :: model
  type(ingot_session) :: session
  real(real64), allocatable, target :: position(:, :), force(:, :)
  real(real64), target :: energy
  character(4096) :: path, number
  integer :: atoms, i

  if (command_argument_count() /= 2) error stop "usage: forces potential.ingot ATOMS"
  call get_command_argument(1, path)
  call get_command_argument(2, number)
  read(number, *) atoms

  ! PyTorch's [atoms, 3].
  allocate(position(3, atoms), force(3, atoms))
  do i = 1, atoms
    position(:, i) = [cos(1.7_real64 * i), sin(1.7_real64 * i), 0.4_real64 * i]
  end do

  call model%open(path)
  call session%create(model)
  call session%run([ingot_array(position)], [ingot_array(energy), ingot_array(force)])
  call session%destroy()
  call model%close()

  print "(es24.15)", energy
  print "(6es24.15)", (position(:, i), force(:, i), i = 1, atoms)
end program
