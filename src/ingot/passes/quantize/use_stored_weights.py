from ingot.ir.program import Program


def use_stored_weights(program: Program) -> Program:
    return program
