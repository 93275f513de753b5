# setup.cfg installs launch/ as this module. In a checkout, this tells type checkers so.
from launch import cli as cli
from launch import hosts as hosts
from launch import model_flags as model_flags
from launch import outputs as outputs
from launch import picture as picture
from launch import query_file as query_file
from launch import reports as reports
from launch import table_flags as table_flags
from launch import writing as writing
