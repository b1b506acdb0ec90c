! Calls each part of the Fortran module on the model of test_fortran.py. It prints what fails.
module callbacks
  use, intrinsic :: iso_c_binding
  implicit none
contains
  integer(c_int) function is_set(flag) bind(c)
    type(c_ptr), value :: flag
    integer(c_int), pointer :: number
    call c_f_pointer(flag, number)
    is_set = number
  end function
end module

program checks
  use, intrinsic :: iso_c_binding
  use callbacks
  use model_module
  implicit none
  type(ingot_model) :: model
  type(ingot_session) :: session
  type(ingot_entry) :: entry
  type(ingot_port) :: port
  type(ingot_pool) :: pool
  type(ingot_tensor) :: outputs(1)
  real, target :: x(4, 3), y(3, 4), wide(8, 3), kept(300), none(4, 0), nothing(0, 4)
  real, allocatable, target :: found(:)
  real, pointer :: missing(:, :) => null()
  double precision, target :: wrong(4, 3)
  complex, target :: z(2), turned(2)
  integer(c_int64_t), target :: step, total, deep(2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 3)
  integer(c_int), target :: flag
  integer(c_int8_t), allocatable :: saved(:)
  integer(c_size_t) :: bytes
  character(200) :: message
  character(40) :: path = "model.ingot"
  logical :: is_done, has_generator
  integer :: stat, i, tally

  call model%open("no such file", stat, message)
  call expect(stat == INGOT_ERROR_FILE .and. index(message, "no such file") > 0, "missing file")
  call model%open_mapped(path)
  call model%close()
  call model%open(path)
  tally = model%find_entry("tally  ")
  entry = model%entry(tally)
  call expect(entry%name == "tally" .and. entry%input_count == 1, "entry")
  entry = model%entry(99)
  call expect(len(entry%name) == 0, "past the last entry")
  call expect(model%find_entry("other") == -1, "no entry")
  port = model%input(0, 0)
  call expect(port%name == "x" .and. port%dtype == INGOT_FLOAT32 .and. port%rank == 2, "input")
  port = model%output(tally, 0)
  call expect(port%dtype == INGOT_INT64 .and. port%rank == 0 .and. .not. port%mutated, "output")
  call expect(model%has_state(), "state")
  call expect(model%has_data_sizes(), "sizes")
  call expect(ingot_default_threads() > 0, "threads")

  call session%create(model, threads=1)
  call ingot_pool_create(pool, 2)
  call session%set_pool(pool)
  x = reshape([(real(i), i = 1, 12)], shape(x))
  y = 0
  call session%output_shapes([ingot_array(x)], outputs)
  call expect(all(ingot_shape(outputs(1)) == [3, 4]), "shapes")
  call session%workspace_size([ingot_array(x)], bytes)
  call session%reserve(bytes)
  call session%set_workspace(c_null_ptr, 0_c_size_t)
  call session%run([ingot_array(x)], [ingot_array(y)])
  call expect(all(nint(y) == nint(2 * transpose(x))), "values")
  call session%run([ingot_array(none)], [ingot_array(nothing)])

  call session%run([ingot_array(wrong)], [ingot_array(y)], stat=stat, errmsg=message)
  call expect(message == "input 'x' has dtype float64, expected float32", message)
  call session%run([ingot_array(wide(::2, :))], [ingot_array(y)], stat=stat, errmsg=message)
  call expect(stat == INGOT_ERROR_INPUT .and. index(message, "not contiguous") > 0, "gaps")
  call session%run([ingot_array(missing)], [ingot_array(y)], stat=stat, errmsg=message)
  call expect(stat == INGOT_ERROR_INPUT .and. index(message, "not associated") > 0, "null")
  outputs(1) = ingot_array(deep)
  call expect(outputs(1)%rank == 15 .and. all(outputs(1)%shape([1, 15]) == [3, 2]), "rank 15")

  z = [(1, 2), (3, 4)]
  call session%run([ingot_array(z)], [ingot_array(turned)], model%find_entry("turn"))
  call expect(all(abs(turned - z * (0, 1)) < 1e-6), "complex")

  kept = [(real(i - 10), i = 1, 300)]
  call session%output_shapes([ingot_array(kept)], outputs, model%find_entry("positive"))
  allocate(found(outputs(1)%shape(1)))
  outputs(1) = ingot_array(found)
  call session%run_sized([ingot_array(kept)], outputs, is_done, model%find_entry("positive"))
  call expect(is_done .and. all(ingot_shape(outputs(1)) == [290]), "sized")
  call expect(all(nint(found(:290)) == nint(kept(11:))), "sized values")

  step = 5
  call add(5)
  call session%save_state(saved)
  call add(10)
  call session%restore_state(saved)
  call add(10)
  call session%reset()
  call add(5)
  call session%seed(1_c_int64_t, has_generator)
  call expect(.not. has_generator, "seed")

  flag = 1
  call session%set_interrupt(is_set, c_loc(flag))
  do i = 1, 1000000 ! It is polled only after some work.
    call session%run([ingot_array(x)], [ingot_array(y)], stat=stat)
    if (stat /= INGOT_OK) exit
  end do
  call expect(stat == INGOT_ERROR_RUN, "interrupt")
  call session%set_interrupt()
  call session%reset()
  call add(5)

  call session%destroy()
  call ingot_pool_destroy(pool)
  call model%close()
  print "(a)", "done"
  call model%open("absent")
  print "(a)", "not stopped"
contains
  subroutine expect(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (.not. holds) print "(a)", what
  end subroutine

  subroutine add(expected)
    integer, intent(in) :: expected
    call session%run([ingot_array(step)], [ingot_array(total)], tally)
    call expect(total == expected, "tally")
  end subroutine
end program
